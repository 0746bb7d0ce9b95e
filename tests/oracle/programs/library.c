/* Short calls into many parts of libc. Each part returns whether its results were right. */

#define _GNU_SOURCE
#include <fnmatch.h>
#include <math.h>
#include <regex.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <wchar.h>

#include "oracle.h"

static int part_printf(void)
{
    char text[80];
    snprintf(text, sizeof text, "%5d|%-6s|%#llx|%c", -42, "ab", 1ULL << 40, 'z');
    return !strcmp(text, "  -42|ab    |0x10000000000|z") && printf("%2$s %1$u\n", 7, "up") == 5;
}

static int part_floats(void)
{
    char text[80];
    snprintf(text, sizeof text, "%.3f %g %a", 3.14159, 2.5e30, 0.5);
    return !strcmp(text, "3.142 2.5e+30 0x1p-1");
}

static int part_parse(void)
{
    int number;
    char word[8];
    volatile double expected = 6.02214e23;
    return strtod("6.02214e23", NULL) == expected && strtof("0.15625", NULL) == 0.15625f &&
           strtoll("-123456789012", NULL, 0) == -123456789012 &&
           sscanf("17 fish", "%d %7s", &number, word) == 2;
}

static int compare_numbers(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static int compare_words(const void *left, const void *right)
{
    return strcasecmp(*(char *const *)left, *(char *const *)right);
}

static void visit_node(const void *node, VISIT order, int depth)
{
    OPAQUE(node);
}

static int part_sort(void)
{
    int numbers[] = {9, 4, 7, 1, 8, 2, 6, 3, 5};
    char *words[] = {"pear", "Fig", "apple", "Plum", "date"};
    void *tree = NULL;
    for (int i = 0; i < 6; i++)
        tsearch(&numbers[i], &tree, compare_numbers);
    twalk(tree, visit_node);
    tdelete(&numbers[1], &tree, compare_numbers);
    qsort(numbers, COUNT(numbers), sizeof *numbers, compare_numbers);
    qsort(words, COUNT(words), sizeof *words, compare_words);
    return numbers[0] == 1 && *words[0] == 'a';
}

static int part_malloc(void)
{
    void *blocks[8];
    for (unsigned i = 0; i < COUNT(blocks); i++)
        blocks[i] = i & 1 ? malloc(24 << i) : calloc(3, 8 << i);
    for (unsigned i = 0; i < COUNT(blocks); i += 2)
        free(blocks[i]);
    for (unsigned i = 1; i < COUNT(blocks); i += 2)
        free(realloc(blocks[i], 700 * i));
    char *aligned = aligned_alloc(256, 512);
    int is_right = aligned && (size_t)aligned % 256 == 0;
    free(aligned);
    return is_right;
}

static int part_strings(void)
{
    char text[160], *rest;
    wchar_t wide[8];
    memset(text, '-', sizeof text);
    strcpy(text, "a stack is copied, then walked; frame by frame");
    strncat(text, " to its root", 20);
    memmove(text + 3, text, 100);
    char *copy = strdup(text);
    int is_right = strstr(text, "walked") && memmem(text, 60, "frame", 5) &&
                   strcasestr(text, "ROOT") && strrchr(text, 'k') > strchr(text, 'k') &&
                   !memcmp(copy, text, strlen(text)) && strspn(text, "a s") == 6 &&
                   strtok_r(copy, ",;", &rest) && strverscmp("v1.9", "v1.10") < 0 &&
                   mbstowcs(wide, "wide", 8) == 4 && wcslen(wide) == 4;
    free(copy);
    return is_right && !fnmatch("*.[ch]", "walk.c", 0);
}

static int part_regex(void)
{
    regex_t pattern;
    regmatch_t match[2];
    if (regcomp(&pattern, "(a|b)c", REG_EXTENDED))
        return 0;
    int is_right = !regexec(&pattern, "xbc", 2, match, 0) && match[1].rm_so == 1;
    regfree(&pattern);
    return is_right;
}

static int part_time(void)
{
    char text[40];
    time_t moment = 1000000000;
    struct tm parts;
    strftime(text, sizeof text, "%F %T %a", gmtime_r(&moment, &parts));
    return !strcmp(text, "2001-09-09 01:46:40 Sun") && timegm(&parts) == moment;
}

static ssize_t count_bytes(void *total, const char *bytes, size_t size)
{
    *(size_t *)total += strnlen(bytes, size);
    return size;
}

static int part_streams(void)
{
    size_t total = 0, room = 0;
    char lines[] = "one\ntwo\n", *line = NULL;
    FILE *in = fmemopen(lines, 8, "r");
    FILE *out = fopencookie(&total, "w", (cookie_io_functions_t){.write = count_bytes});
    while (getline(&line, &room, in) > 0)
        fputs(line, out);
    return !fclose(in) && !fclose(out) && total == 8;
}

static int part_math(void)
{
    volatile double x = 0.75;
    double one = pow(sin(x), 2) + cos(x) * cos(x), same = exp(log(x)) + tan(atan2(x, 1)) - x;
    return fabs(one - 1) < 1e-9 && fabs(same - x) < 1e-9 && fabs(tgamma(x + 3.25) - 6) < 1e-9 &&
           fmod(x * 100, 8) == 3 && erf(x) < cbrt(x) && fabs(sin(x * 1e15)) <= 1;
}

#define PART(name) {#name, part_##name}

static const struct {
    const char *name;
    int (*is_right)(void);
} parts[] = {
    PART(printf), PART(floats), PART(parse), PART(sort), PART(malloc),
    PART(strings), PART(regex), PART(time), PART(streams), PART(math),
};

int run_library(const char *part)
{
    for (unsigned i = 0; i < COUNT(parts); i++)
        if (*parts[i].name == *part && !strcmp(parts[i].name, part))
            return !parts[i].is_right();
    return 1;
}
