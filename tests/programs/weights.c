/* weights CASE: work whose amounts are known. */
#include "spin.h"
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

static double cpu_seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* Goes by the clock, since the same loop need not run as fast twice. */
FRAME void burn(double seconds)
{
	for (double end = cpu_seconds() + seconds; cpu_seconds() < end;)
		SPIN(50000);
}

FRAME void three_parts(void) { burn(0.0309); }
FRAME void one_part(void) { burn(0.0103); }

FRAME void touch(long pages)
{
	volatile char *memory = mmap(NULL, pages * 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	madvise((void *)memory, pages * 4096, MADV_NOHUGEPAGE);
	for (long page = 0; page < pages; page++)
		memory[page * 4096] = 1;
	munmap((void *)memory, pages * 4096);
}

/* Goes by the kernel's count, since a timer may beat its sleep. Prints how often it was preempted. */
FRAME void naps(int count)
{
	struct rusage before, now;

	getrusage(RUSAGE_SELF, &before);
	do {
		usleep(1000);
		getrusage(RUSAGE_SELF, &now);
	} while (now.ru_nvcsw - before.ru_nvcsw < count);
	printf("%ld\n", now.ru_nivcsw - before.ru_nivcsw);
}

int main(int argc, char **argv)
{
	CASE("split") for (int i = 0; i < 50; i++) {
		three_parts();
		one_part();
	}
	CASE("faults") touch(atol(argv[2]));
	CASE("naps") naps(atoi(argv[2]));
	printf("%f\n", cpu_seconds());
}
