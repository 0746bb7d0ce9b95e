/*
 * Threads that wait nearly all their lives. Each prints its id, the time from its birth to
 * its end, and the CPU time within that, in nanoseconds.
 */
#include "spin.h"
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>

#define MS 1000000LL

static long long read_clock(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

struct life {
	pthread_t thread;
	int tid;
	long long elapsed, running;
};

static void (*task)(void);

/* Without malloc, whose locks a thread would wait for as it exits. */
static long long run_delay(void)
{
	char text[64] = "0 0";
	int file = open("/proc/thread-self/schedstat", O_RDONLY);

	if (file >= 0 && (read(file, text, sizeof(text) - 1) < 0 || close(file)))
		abort();
	return atoll(strchr(text, ' '));
}

/* On a busy machine, a thread waits for a CPU long before its first instruction. */
static long long time_of_birth(void)
{
	long long delay, now;

	do {
		delay = run_delay();
		now = read_clock(CLOCK_MONOTONIC) - read_clock(CLOCK_THREAD_CPUTIME_ID);
	} while (delay != run_delay());
	return now - delay;
}

static void *live(void *argument)
{
	struct life *life = argument;

	life->tid = gettid();
	life->elapsed = -time_of_birth();
	task();
	life->running = read_clock(CLOCK_THREAD_CPUTIME_ID);
	life->elapsed += read_clock(CLOCK_MONOTONIC);
	/* The C library's way out can wait for locks, which would be time that nobody measures. */
	return (void *)syscall(SYS_exit, 0);
}

static struct life *start(int count, void (*chosen)(void))
{
	struct life *lives = calloc(count, sizeof(*lives));
	pthread_attr_t small;

	task = chosen;
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 256 << 10);
	for (int n = 0; n < count; n++)
		if (pthread_create(&lives[n].thread, &small, live, &lives[n]))
			abort();
	return lives;
}

static void join(struct life *lives, int count)
{
	for (int n = 0; n < count; n++)
		pthread_join(lives[n].thread, NULL);
	for (int n = 0; n < count; n++)
		printf("%d %lld %lld\n", lives[n].tid, lives[n].elapsed, lives[n].running);
	fflush(stdout);
}

FRAME void nap(long long ns) { nanosleep(&(struct timespec){ns / (1000 * MS), ns % (1000 * MS)}, NULL); }

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int is_over;

FRAME void await_broadcast(void)
{
	pthread_mutex_lock(&lock);
	while (!is_over)
		pthread_cond_wait(&changed, &lock);
	pthread_mutex_unlock(&lock);
}

static void broadcast(void)
{
	pthread_mutex_lock(&lock);
	is_over = 1;
	pthread_cond_broadcast(&changed);
	pthread_mutex_unlock(&lock);
}

/* The lengths differ, so that the threads wake at all times. */
FRAME void take_naps(void)
{
	for (int n = 0; n < 12; n++)
		nap(100 * MS + gettid() % 100 * MS);
}

FRAME void first_wait(void) { wait_for_go(); }
FRAME void last_wait(void) { wait_for_go(); }

/* Between its two waits it says that it runs, and runs until the file `flag` exists. */
FRAME void wait_and_spin(const char *flag)
{
	first_wait();
	say_ready();
	while (access(flag, F_OK))
		SPIN(10000);
	last_wait();
}

static const char *flag_path;

static void wait_and_spin_for_flag(void) { wait_and_spin(flag_path); }

/* Each nap sends a large sample. */
FRAME void fill_the_ring(void)
{
	volatile char ballast[32 << 10];

	memset((char *)ballast, 1, sizeof(ballast));
	nap(200 * MS);
	spins += ballast[0];
}

int main(int argc, char **argv)
{
	int count = atoi(argv[2]);

	CASE("broadcast") {
		struct life *lives = start(count, await_broadcast);

		nap(atoi(argv[3]) * MS);
		broadcast();
		join(lives, count);
	}
	CASE("naps") join(start(count, take_naps), count);
	CASE("spin") {
		flag_path = argv[3];
		say_ready();
		wait_for_go();
		join(start(count, wait_and_spin_for_flag), count);
	}
	CASE("exits") {
		say_ready();
		wait_for_go();
		join(start(count, fill_the_ring), count);
		pause();
	}
	return 0;
}
