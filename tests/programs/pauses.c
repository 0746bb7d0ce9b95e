/* Does what each byte of its input says, and answers each with a byte. */
#include "spin.h"
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

#define PAGE 4096

static void *volatile blocks[3][4];

static void answer(char byte)
{
	if (write(1, &byte, 1) != 1)
		abort();
}

static inline long cpu_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

FRAME void ticks(void) { spins++; }

#define PHASE(name, n)                                                                             \
	FRAME void name(void)                                                                      \
	{                                                                                          \
		for (int i = 0; i < 3; i++)                                                        \
			blocks[n][i] = malloc(1000);                                               \
		blocks[n][3] = mmap(0, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);       \
		for (int i = 0; i < 10; i++)                                                       \
			ticks();                                                                   \
		for (long end = cpu_ms() + 60; cpu_ms() < end;)                                    \
			SPIN(100000);                                                              \
	}

PHASE(before, 0)
PHASE(during, 1)
PHASE(after, 2)

/* Of what `before` has allocated, one block stays. */
FRAME void releases(void)
{
	free(blocks[0][0]);
	blocks[0][1] = realloc(blocks[0][1], 5000);
	munmap(blocks[0][3], PAGE);
}

FRAME void *sleeps_for_ever(void *unused)
{
	for (;;)
		pause();
}

FRAME void serves(void);
FRAME void spans(void) { answer('('); serves(); }
FRAME void ends_in_pause(void) { answer('['); serves(); }

FRAME void serves(void)
{
	pthread_t thread;
	char order;

	while (read(0, &order, 1) == 1) {
		switch (order) {
		case 'b': before(); break;
		case 'd': during(); break;
		case 'a': after(); break;
		case 'r': releases(); break;
		case 't': pthread_create(&thread, NULL, sleeps_for_ever, NULL); break;
		case '(': spans(); break;
		case '[': ends_in_pause(); break;
		case ')': return;
		/* A probe is a breakpoint there. */
		case 'T': order = *(volatile char *)ticks; break;
		case 'M': order = *(volatile char *)malloc; break;
		}
		answer(order);
	}
	_exit(0);
}

int main(void)
{
	say_ready();
	serves();
}
