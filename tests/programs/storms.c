/* storms threads|forks|execs|plugins|calls COUNT [LIBRARY]...
 *
 * Says "ready", waits for a byte, calls work() COUNT times in the way named, says "done", and
 * waits for its input to end. It aborts if a call, a thread or a child goes wrong.
 */
#include "spin.h"

#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/random.h>
#include <sys/wait.h>

#define AT_ONCE 8
#define BALLAST_BYTES (400 << 10)
#define THREAD_STACK_BYTES (64 << 10)

static pthread_barrier_t all_born;

FRAME long work(long number)
{
	long *volatile block = malloc(100000);

	*block = number;
	SPIN(50000);
	number = *block;
	free(block);
	return 2 * number;
}

FRAME void *in_thread(void *number)
{
	pthread_barrier_wait(&all_born);
	return (void *)work((long)number);
}

FRAME void threads(long count)
{
	pthread_t *all = calloc(count, sizeof(*all));
	pthread_attr_t small;
	void *result;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, THREAD_STACK_BYTES);
	pthread_barrier_init(&all_born, NULL, count);
	for (long n = 0; n < count; n++)
		assert(!pthread_create(&all[n], &small, in_thread, (void *)n));
	for (long n = 0; n < count; n++)
		assert(!pthread_join(all[n], &result) && (long)result == 2 * n);
}

FRAME void children(long count, const char *program)
{
	int status;

	for (long n = 0; n < count + AT_ONCE; n++) {
		if (n < count && !fork()) {
			if (program)
				execl(program, program, "child", NULL);
			_exit(work(21));
		}
		if (n >= AT_ONCE)
			assert(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == 42);
	}
}

/* The libraries are builds of this file, and take turns at one address. */
FRAME void plugins(long count, char **paths, int path_count)
{
	for (long n = 0; n < count; n++) {
		void *library = dlopen(paths[n % path_count], RTLD_NOW);
		long (*its_work)(long) = dlsym(library, "work");

		assert(library && its_work(n) == 2 * n && !dlclose(library));
	}
}

/* Its samples are large and do not compress, so that a few fill a ring or a disk. */
FRAME void calls(long count)
{
	char ballast[BALLAST_BYTES];

	assert(getrandom(ballast, sizeof(ballast), 0) == sizeof(ballast));
	for (long n = 0; n < count; n++)
		assert(work(n) == 2 * n);
}

int main(int argc, char **argv)
{
	CASE("child") return work(21);

	long count = atol(argv[2]);

	say_ready();
	wait_for_go();
	CASE("threads") threads(count);
	CASE("forks") children(count, NULL);
	CASE("execs") children(count, argv[0]);
	CASE("plugins") plugins(count, argv + 3, argc - 3);
	CASE("calls") calls(count);
	assert(write(1, "done\n", 5) == 5);
	for (;;)
		wait_for_go();
}
