/*
 * Threads that wait in known places. A busy machine stretches every wait, so each case
 * prints what it has measured, as lines of a name and nanoseconds.
 */
#include "spin.h"
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

#define MS 1000000LL

static long long read_clock(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

static long long now(void) { return read_clock(CLOCK_MONOTONIC); }
static long long cpu_time(void) { return read_clock(CLOCK_THREAD_CPUTIME_ID); }

#define TIMED(total, call) (total -= now(), call, total += now())
#define REPORT(name) printf(#name " %lld\n", name##_ns)

static pthread_t start(void *(*function)(void *))
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, function, NULL))
		abort();
	return thread;
}

static void stay_on_one_cpu(void)
{
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	sched_setaffinity(0, sizeof(one), &one);
}

FRAME void sleep_ns(long long ns) { nanosleep(&(struct timespec){0, ns}, NULL); }

/* Their callees have the same PC and the same SP: only whole stacks tell them apart. */
FRAME void short_nap(long long ns) { sleep_ns(ns); }
FRAME void long_nap(long long ns) { sleep_ns(ns); }
FRAME void rare_nap(long long ns) { sleep_ns(ns); }

FRAME void naps(int rounds, long long ns)
{
	long long short_nap_ns = 0, long_nap_ns = 0, rare_nap_ns = 0;

	for (int round = 0; round < rounds; round++) {
		TIMED(short_nap_ns, short_nap(ns));
		TIMED(long_nap_ns, long_nap(3 * ns));
		if (round == rounds * 3 / 4)
			TIMED(rare_nap_ns, rare_nap(150 * MS));
	}
	REPORT(short_nap), REPORT(long_nap), REPORT(rare_nap);
}

FRAME void naps_on_a_large_stack(void)
{
	volatile char ballast[128 << 10];

	memset((char *)ballast, 1, sizeof(ballast));
	naps(200, MS / 10);
	spins += ballast[0];
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long long take_lock_ns;

FRAME void take_lock(void) { pthread_mutex_lock(&lock); }

FRAME void *contender(void *unused)
{
	TIMED(take_lock_ns, take_lock());
	pthread_mutex_unlock(&lock);
	return NULL;
}

static void locks(void)
{
	for (int round = 0; round < 4; round++) {
		pthread_mutex_lock(&lock);
		pthread_t thread = start(contender);
		sleep_ns(80 * MS);
		pthread_mutex_unlock(&lock);
		pthread_join(thread, NULL);
	}
	REPORT(take_lock);
}

FRAME void read_disk(int file)
{
	static char block[1 << 16] __attribute__((aligned(4096)));

	if (pread(file, block, sizeof(block), 0) != sizeof(block))
		abort();
}

static void disk(const char *path)
{
	int file = open(path, O_RDONLY | O_DIRECT);

	for (int round = 0; round < 300; round++)
		read_disk(file);
}

/* Its time off the CPU goes by the gaps in the clock, which CPU time stolen by a host also makes. */
FRAME void *compete(void *unused)
{
	long long compete_ns = -now(), running_ns = -cpu_time();

	while (cpu_time() < 200 * MS)
		SPIN(100000);
	compete_ns += now(), running_ns += cpu_time();
	printf("elapsed-%d %lld\nrunning-%d %lld\n", gettid(), compete_ns, gettid(), running_ns);
	return NULL;
}

static void contention(void)
{
	stay_on_one_cpu();
	pthread_t threads[] = {start(compete), start(compete), start(compete)};

	for (int n = 0; n < 3; n++)
		pthread_join(threads[n], NULL);
}

static int there[2], back[2];

FRAME void receive(int *pipe)
{
	char ball;

	if (read(pipe[0], &ball, 1) != 1)
		pthread_exit(NULL);
}

FRAME void *echo(void *unused)
{
	do
		receive(there);
	while (write(back[1], "", 1) == 1);
	abort();
}

/* Prints the time of each batch of round trips, until its standard input ends. */
static void ping_pong(int trips)
{
	stay_on_one_cpu();
	if (pipe(there) || pipe(back))
		abort();
	start(echo);
	for (say_ready();; fflush(stdout)) {
		wait_for_go();
		long long batch_ns = -now();

		for (int trip = 0; trip < trips && write(there[1], "", 1) == 1; trip++)
			receive(back);
		batch_ns += now();
		REPORT(batch);
	}
}

/* Its caller can only be found through the frame pointer, which /proc does not tell. */
FRAME void hang_on_frame_pointer(int bytes)
{
	volatile char array[bytes];

	array[0] = 0;
	pause();
	spins += array[0];
}

FRAME void *never_wake(void *unused) { hang_on_frame_pointer(100); return NULL; }
FRAME void *never_wait(void *unused) { SPIN_FOREVER; }
FRAME void await_input(void) { wait_for_go(); }

FRAME void *brief_work(void *unused)
{
	long long brief_work_ns = 0;

	TIMED(brief_work_ns, ({ while (cpu_time() < 5 * MS) SPIN(10000); }));
	printf("elapsed-%d %lld\nrunning-%d %lld\n", gettid(), brief_work_ns, gettid(), cpu_time());
	return NULL;
}

int main(int argc, char **argv)
{
	CASE("naps") naps(atoi(argv[2]), atoi(argv[3]));
	CASE("large-naps") naps_on_a_large_stack();
	CASE("locks") locks();
	CASE("disk") disk(argv[2]);
	CASE("contention") contention();
	CASE("ping-pong") ping_pong(atoi(argv[2]));
	CASE("brief") for (int n = 0; n < 10; n++) pthread_join(start(brief_work), NULL);
	CASE("blocked") {
		start(never_wake);
		if (argc > 2)
			start(never_wait);
		say_ready();
		await_input();
		pause();
	}
	return 0;
}
