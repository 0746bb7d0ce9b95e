/* Every shape of stack frame that we could get a compiler to make. Nothing here calls libc. */

#include <stdarg.h>

#include "oracle.h"

static volatile int sink;

KEPT int leaf(int x)
{
    OPAQUE(x);
    return x * 3 + 1;
}

KEPT int leaf_with_locals(int x)
{
    volatile int cells[6];
    cells[x & 3] = x;
    cells[5] = 2;
    return cells[x & 3] + cells[5];
}

KEPT int leaf_short_of_registers(const volatile int *in)
{
    int a = in[0], b = in[1], c = in[2], d = in[3], e = in[0], f = in[1], g = in[2], h = in[3];
    int i = in[0], j = in[1], k = in[2], l = in[3], m = in[0], n = in[1], o = in[2], p = in[3];
    sink = p ^ o ^ n ^ m ^ l ^ k ^ j ^ i;
    return (a & p) + (b | o) + (c ^ n) + (d & m) + (e | l) + (f ^ k) + (g & j) + (h | i);
}

KEPT int touch(void *memory, int x)
{
    OPAQUE(memory);
    return *(char *)memory = x & 63;
}

KEPT int holds_values_across_calls(int x)
{
    int a = leaf(x), b = leaf(a & 7), c = leaf(b), d = leaf(c & 15), e = leaf(d), f = leaf(x + 1);
    return leaf(f) + (a ^ b) + (c & d) + (e | f) + x;
}

KEPT int recursive(int n)
{
    if (n < 2)
        return n;
    int left = recursive(n - 1);
    OPAQUE(left);
    return left ^ (recursive(n - 2) * 2 + n);
}

int pong(int n);

KEPT int ping(int n)
{
    int below = n ? pong(n - 1) : 0;
    OPAQUE(below);
    return below + n;
}

KEPT int pong(int n)
{
    char local[24];
    return touch(local, n) + (n ? ping(n - 1) : 1) + local[0];
}

KEPT int tail_call(int x)
{
    return leaf_with_locals(x + 1);
}

KEPT int tail_call_after_frame(int x)
{
    int y = leaf(x);
    return tail_call(leaf(y) + x + y);
}

KEPT int tail_call_or_not(int x)
{
    if (x & 1)
        return leaf(x);
    if (x & 2)
        return tail_call(leaf(x) + x);
    return leaf(x) + 1;
}

KEPT int tail_call_by_pointer(int (*function)(int), int x)
{
    return function(leaf(x) & 7);
}

KEPT int shrink_wrapped(int x)
{
    if (__builtin_expect(x & 1, 1))
        return x + 5;
    int a = leaf(x), b = leaf(a);
    if (x & 2)
        return a - b;
    return leaf(b) + a + b + x;
}

KEPT __attribute__((cold)) int rarely(int x)
{
    return sink = x;
}

/* gcc moves the cold branch away, to code that starts with a frame already made. */
KEPT int with_cold_part(int x)
{
    int y = leaf(x);
    if (x & 1) {
        y += rarely(y);
        y ^= rarely(x);
    }
    return leaf(y) + x + y;
}

/* The sizes pass the reach of each CPU's immediate operands in turn. */
#define BIG_FRAME(bytes)                                   \
    KEPT int frame_of_##bytes(int x)                       \
    {                                                      \
        char buffer[bytes];                                \
        return touch(buffer, x) + touch(buffer + bytes - 1, x) + buffer[0]; \
    }
BIG_FRAME(600)
BIG_FRAME(5000)
BIG_FRAME(70000)

KEPT int with_alloca(int x)
{
    char *first = __builtin_alloca(x * 8 + 1);
    int sum = touch(first, x);
    if (x & 1)
        sum += touch(__builtin_alloca(x + 40), x);
    return sum + *first;
}

KEPT int with_array_in_loop(int x)
{
    int sum = 0;
    for (int i = 1; i <= (x & 1) + 1; i++) {
        char varying[i * 24 + x];
        sum += touch(varying, i);
    }
    return sum;
}

KEPT int over_aligned(int x)
{
    _Alignas(64) char line[64];
    return touch(line, x) + line[0];
}

/* On x86 gcc then reaches the arguments through a third register, and writes CFA expressions. */
KEPT int over_aligned_and_varying(int x)
{
    _Alignas(128) char line[32];
    char varying[x + 9];
    return touch(line, x) + with_alloca(touch(varying, x)) + line[0];
}

KEPT int variadic(int count, ...)
{
    va_list arguments;
    va_start(arguments, count);
    int sum = (int)va_arg(arguments, double);
    while (count--)
        sum += leaf(va_arg(arguments, int));
    va_end(arguments);
    return sum;
}

KEPT int many_arguments(int a, int b, int c, int d, int e, int f, int g, int h, int i, int j)
{
    return leaf(a + j) + b + c + d + e + f + g + h + i;
}

KEPT int passes_on_the_stack(int x)
{
    return many_arguments(x, 1, 2, 3, 4, 5, 6, 7, leaf(x), x + 1) + variadic(2, 1.5, x, 7);
}

struct record {
    long fields[5];
};

/* On i386 the callee pops the hidden pointer. */
KEPT struct record returns_struct(int x)
{
    struct record made;
    made.fields[0] = made.fields[1] = made.fields[2] = made.fields[3] = x;
    made.fields[4] = leaf(x);
    return made;
}

/* On arm the struct arrives half in registers, which the callee pushes before all else. */
KEPT int takes_struct(int x, struct record given)
{
    return touch(&given, x) + given.fields[4];
}

KEPT int passes_structs(int x)
{
    return takes_struct(x, returns_struct(x)) + returns_struct(x + 1).fields[2];
}

KEPT int switch_in_frame(int x)
{
    int y = leaf(x);
    switch (x) {
    case 0: return leaf(y) + 1;
    case 1: y += leaf_with_locals(y); /* fall through */
    case 2: return y - tail_call(x);
    case 3: return leaf(y + 9);
    case 4: sink = y; break;
    case 5: y ^= shrink_wrapped(y); break;
    case 6: return passes_on_the_stack(y) + x;
    case 7: y = y * y; break;
    }
    return leaf(y) + x;
}

KEPT int switch_without_frame(int x)
{
    switch (x) {
    case 0: return sink + 4;
    case 1: return sink * 5;
    case 2: sink = 8; return 1;
    case 3: return leaf(x);
    case 4: return sink ^ 77;
    case 5: return sink >> 2;
    case 6: return tail_call(sink & 7);
    default: return 0;
    }
}

KEPT int computed_goto(int x)
{
    static void *const steps[] = {&&call, &&add, &&call_other, &&done};
    int at = x & 1;
    goto *steps[at++];
call:
    x = leaf(x);
    goto *steps[at++];
add:
    x += sink & 3;
    goto *steps[at++];
call_other:
    x ^= leaf_with_locals(x);
    goto *steps[at++];
done:
    return x;
}

KEPT double halve(double x)
{
    sink = 1;
    return x / 2;
}

/* Through a pointer, or gcc sees which registers the callee leaves alone. */
static double (*volatile unknown_halve)(double) = halve;

KEPT int holds_doubles_across_calls(int x)
{
    double a = unknown_halve(x), b = unknown_halve(a + 1), c = unknown_halve(a * b);
    return (int)(unknown_halve(c) + a * b + c);
}

#ifdef __arm__
#define IN_MODE(mode) __attribute__((target(mode)))
#else
#define IN_MODE(mode)
#endif

KEPT IN_MODE("thumb") int thumb_inner(int x)
{
    char local[12];
    return touch(local, x) + local[0];
}

KEPT IN_MODE("arm") int arm_middle(int x)
{
    int y = thumb_inner(x);
    return thumb_inner(x + y);
}

KEPT IN_MODE("thumb") int thumb_outer(int x)
{
    char varying[x + 4];
    return touch(varying, x) + arm_middle(x) + varying[0];
}

KEPT IN_MODE("arm") int arm_outermost(int x)
{
    char varying[x + 4];
    return touch(varying, x) + thumb_outer(x) + varying[0];
}

/* Leaves code addresses in a live frame, to mislead an unwinder that scans. */
KEPT int keeps_code_addresses(int x)
{
    void *volatile bait[3] = {__builtin_return_address(0), (void *)leaf, __builtin_return_address(0)};
    return tail_call_by_pointer(tail_call_or_not, x) + (bait[0] == bait[2]);
}

static int (*const volatile with_few_paths[])(int) = {
    holds_values_across_calls, tail_call_after_frame, frame_of_600, frame_of_5000, frame_of_70000,
    with_array_in_loop, over_aligned, over_aligned_and_varying, passes_structs, with_cold_part,
    computed_goto, holds_doubles_across_calls, arm_outermost, keeps_code_addresses,
};

static int (*const volatile with_many_paths[])(int) = {
    tail_call_or_not, shrink_wrapped, switch_in_frame, switch_without_frame,
};

int run_shapes(int seed)
{
    int cells[4] = {seed, 1, 2, 3};
    for (int x = seed; x < seed + 2; x++)
        for (unsigned i = 0; i < COUNT(with_few_paths); i++)
            sink = with_few_paths[i](x) & 255;
    for (int x = 0; x < 8; x++)
        for (unsigned i = 0; i < COUNT(with_many_paths); i++)
            sink = with_many_paths[i](x) & 255;
    sink = leaf_short_of_registers(cells) + ping(4);
    return recursive(4) != 12;
}
