/* Calls and allocations that are known by construction. Prints the sum of the results. */
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>

#define FRAME __attribute__((noipa))
#define KEEP_FRAME __asm__ volatile("" ::: "memory")

static jmp_buf landing;

FRAME int t_leaf(int a, const char *b, int c, int d, int e) { return a + *b + c + d + e; }
FRAME int t_last(int n) { return n + 1; }
FRAME int t_tail(int n) { return t_last(n + 1); }
FRAME int t_by_pointer(int (*function)(int)) { return function(7); }
FRAME void t_jumps(void) { longjmp(landing, 1); }
FRAME void *use(void *block) { return block; }
FRAME void keeps(void) { use(malloc(100)), use(realloc(use(calloc(2, 10)), 300)); KEEP_FRAME; }
FRAME void frees(void) { free(use(malloc(1 << 20))); KEEP_FRAME; }

#ifdef __arm__
__attribute__((target("thumb")))
#endif
FRAME int t_maybe_thumb(int n) { return 3 * n; }

FRAME int t_outer(int n)
{
	volatile int sum = t_leaf(-n, "text", 3, 4, 5);

	sum += t_tail(n);
	sum += t_by_pointer(t_last);
	if (!setjmp(landing))
		t_jumps();
	return sum + t_maybe_thumb(n);
}

int main(void)
{
	int total = 0;

	for (int n = 1; n <= 3; n++)
		total += t_outer(n), keeps(), frees();
	printf("%d\n", total);
}
