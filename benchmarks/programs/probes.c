/* probes: for each letter on standard input, times one kind of call, in nanoseconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define BATCH 500
#define BATCHES 41

/* The worst case for a ratio: one hit, on an instruction that the kernel emulates. */
void *valloc(size_t size);
__asm__(".globl valloc\n.type valloc, @function\nvalloc: push %rbx\n pop %rbx\n ret");

__attribute__((noipa)) void *use(void *block) { return block; }
__attribute__((noipa)) void *traced(void *block) { return (char *)use(use(block)) + (long)block; }

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

static int ascending(const void *a, const void *b) { return *(long *)a - *(long *)b; }

int main(void)
{
	for (int kind; (kind = getchar()) != EOF; fflush(stdout)) {
		long times[BATCHES];

		for (int batch = 0; batch < BATCHES; batch++) {
			long start = now();

			for (int n = 0; n < BATCH; n++)
				if (kind == 'm')
					free(use(malloc(16)));
				else
					use(kind == 'v' ? valloc(16) : traced(NULL));
			times[batch] = now() - start;
		}
		qsort(times, BATCHES, sizeof(*times), ascending);
		printf("%f\n", (double)times[BATCHES / 2] / BATCH);
	}
}
