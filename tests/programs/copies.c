/* Functions that the compiler inlines, clones and splits. Their calls are known by construction. */
#include <stdio.h>
#include <stdlib.h>

#define KEPT __attribute__((noinline))

static volatile long sink;

int t_odd(int n) { sink += n; return n & 1; }
int (*volatile by_pointer)(int) = t_odd;

static inline __attribute__((always_inline)) void t_unrolled(long n) { sink ^= n; }

/* Its first argument is always the same, and its second is never used. */
static KEPT int t_find(int rounds, int unused, int key, const char *name)
{
	for (int n = 0; n < rounds; n++)
		sink += key + name[0];
	return 2 * key;
}

int t_split(int n)
{
	if (n % 10)
		return 0;
	for (int round = 0; round < n; round++) {
		sink += rand(), sink ^= rand(), sink *= rand();
		fprintf(stderr, "%.0d", 0), fflush(stderr), sink -= rand();
	}
	return 1;
}

struct large { long words[4]; };

KEPT __attribute__((noclone)) struct large t_mixed(double factor, signed char small, const char *text)
{
	return (struct large){{factor * small, *text, sink}};
}

static KEPT int t_host(int n) { return t_odd(n) + rand(); }

int main(int argc, char **argv)
{
	for (int n = 0; n < 200 * argc; n++)
		t_odd(n);
	for (int n = 0; n < 10; n++)
		by_pointer(n);
#pragma GCC unroll 3
	for (int n = 0; n < 3; n++)
		t_unrolled(n + 5);
	for (int n = 0; n < 3 * argc; n++)
		sink += t_find(7, rand(), 100 + n, n ? "later" : "first");
	for (int n = 0; n < 50 * argc; n++)
		sink += t_split(n);
	sink += t_mixed(1.5 * argc, -argc, argc ? "text" : argv[0]).words[0];
	sink += t_host(1000 + argc);
	return 0;
}
