/*
 * periodic PERIOD_NS CPU_MS: after a byte on standard input, spends each quarter of every period of
 * the clock in a function of its own. Prints the CPU time that it has used, in nanoseconds.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static long long period;

static long long read_clock(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

#define QUARTER(n)                                                       \
	__attribute__((noipa)) void quarter##n(void)                     \
	{                                                                \
		while (read_clock(CLOCK_MONOTONIC) % period * 4 / period == n) \
			;                                                \
	}

QUARTER(0)
QUARTER(1)
QUARTER(2)
QUARTER(3)

int main(int argc, char **argv)
{
	char go;

	if (argc != 3 || write(1, "ready\n", 6) != 6 || read(0, &go, 1) != 1)
		return 1;
	period = atoll(argv[1]);

	long long start = read_clock(CLOCK_PROCESS_CPUTIME_ID);

	while (read_clock(CLOCK_PROCESS_CPUTIME_ID) - start < atoll(argv[2]) * 1000000) {
		quarter0();
		quarter1();
		quarter2();
		quarter3();
	}
	printf("%lld\n", read_clock(CLOCK_PROCESS_CPUTIME_ID) - start);
	return 0;
}
