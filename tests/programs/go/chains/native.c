#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "_cgo_export.h"

#ifdef OWN_THREAD_LOCALS /* which push Go's from its usual place */
__thread long before[5] = {1}, after[5];
#endif

/* C may overwrite the register in which Go keeps the goroutine. */
#ifdef __x86_64__
#define CLOBBER() asm volatile("xor %%r14d, %%r14d" ::: "r14")
#else
#define CLOBBER() asm volatile("mov x28, xzr" ::: "x28")
#endif

static volatile long sink;
static void *volatile block;

__attribute__((noipa)) static void c_inner(enum job job)
{
	char byte;

	CLOBBER();
	while (job == SPIN)
		sink++;
	while (job == ALLOCATE) {
		free(block);
		block = malloc(1 << 20);
		usleep(1000);
	}
	if (job == READ)
		sink += read(0, &byte, 1);
	else
		goCallback();
	sink++;
}

/* Its frame has no fixed size, so only the frame pointer finds its caller. */
__attribute__((noipa)) void c_outer(enum job job)
{
	volatile char room[16 + job];

	room[0] = 0;
	c_inner(job);
	sink += room[0];
}

static void *c_thread(void *unused)
{
	c_outer(CALL_BACK);
	return unused;
}

void c_start_thread(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, c_thread, NULL);
	pthread_join(thread, NULL);
}

void c_echo(void)
{
	CLOBBER();
	goEcho();
	sink++;
}
