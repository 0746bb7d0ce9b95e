/* cases CASE...: for each, a child spins in a known stack. Prints their pids and statuses. */
#include "../../programs/spin.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>

#define SPIN_MS 160
#define STEP_MS 20

/* Hides from clang that nothing returns, or it would not save return addresses. */
static volatile int forever = 1;
static int *volatile nowhere;

FRAME void leaf(void) { while (forever) spins++; }
FRAME void middle(void) { leaf(); }
FRAME void outer(void) { middle(); }

FRAME int compare(const void *left, const void *right)
{
	leaf();
	return spins;
}

FRAME void sorts(void)
{
	int pair[2] = {0};

	qsort(pair, 2, sizeof(*pair), compare);
}

FRAME void reads_zeros(void)
{
	static char buffer[1 << 18];
	int zero = open("/dev/zero", O_RDONLY);

	while (read(zero, buffer, sizeof(buffer)) > 0)
		;
}

FRAME void reads_clock(void)
{
	struct timespec now;

	while (!clock_gettime(CLOCK_MONOTONIC, &now))
		;
}

FRAME void handler(int number) { leaf(); }
FRAME void interrupted(void) { *nowhere = 1; }

FRAME void faults(const char *options)
{
	static char other_stack[1 << 16];
	struct sigaction action = {.sa_handler = handler};

	if (strstr(options, "siginfo"))
		action.sa_flags |= SA_SIGINFO;
	if (strstr(options, "altstack")) {
		action.sa_flags |= SA_ONSTACK;
		if (sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof(other_stack)}, NULL))
			abort();
	}
	sigaction(SIGSEGV, &action, NULL);
	interrupted();
}

#ifdef __arm__
#define IN(set) FRAME __attribute__((target(set)))
IN("thumb") void thumb_inner(void) { leaf(); }
IN("arm") void arm_inner(void) { thumb_inner(); }
IN("thumb") void thumb_outer(void) { arm_inner(); }
IN("arm") void arm_outer(void) { thumb_outer(); }
#endif

#ifdef WITH_PLT
/* Outside a PIE, a function's address is its stub's. With that in its slot, the stub spins. */
FRAME void calls_stub(void)
{
	void *volatile *slot = NULL, *real = dlsym(RTLD_NEXT, "getppid");

	getppid();
	for (ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag; entry++)
		if (entry->d_tag == DT_PLTGOT)
			slot = (void **)entry->d_un.d_ptr;
	while (*slot != real)
		slot++;
	*slot = getppid;
	getppid();
}
#endif

FRAME void *run(void *name)
{
	if (strstr(name, "chain"))
		outer();
	if (strstr(name, "qsort"))
		sorts();
	if (strstr(name, "system-call"))
		reads_zeros();
	if (strstr(name, "vdso"))
		reads_clock();
	if (strstr(name, "signal"))
		faults(name);
#ifdef __arm__
	if (strstr(name, "interworking"))
		arm_outer();
#endif
#ifdef WITH_PLT
	if (strstr(name, "plt"))
		calls_stub();
#endif
	return NULL;
}

/* While the host stalls an emulated CPU, much time passes with one sample. So limit each step. */
static void end_after_ms(int child, long ms)
{
	clockid_t its_clock;
	struct timespec used;

	clock_getcpuclockid(child, &its_clock);
	for (long before = 0, now; ms > 0 && !waitpid(child, NULL, WNOHANG); before = now) {
		usleep(1000 * STEP_MS);
		clock_gettime(its_clock, &used);
		now = 1000 * used.tv_sec + used.tv_nsec / 1000000;
		ms -= now - before < STEP_MS ? now - before : STEP_MS;
	}
	kill(child, SIGPROF);
}

static long ms_for(const char *name)
{
	if (strstr(name, "vdso")) /* only a part of a clock reading's time is spent there */
		return 10 * SPIN_MS;
	if (strstr(name, "altstack")) /* under emulation, such a sample can outlast its period */
		return 2 * SPIN_MS;
	return SPIN_MS;
}

int main(int argc, char **argv)
{
	signal(SIGPROF, leave);
	for (char **name = argv + 1; *name; name++) {
		pthread_t thread;
		int status = -1, child = fork();

		if (child) {
			end_after_ms(child, ms_for(*name));
			waitpid(child, &status, 0);
			printf("%s/%s %d %d\n", basename(argv[0]), *name, child, status);
			continue;
		}
		if (!strstr(*name, "thread"))
			run(*name);
		else if (!pthread_create(&thread, NULL, run, *name))
			pthread_join(thread, NULL);
		_exit(1);
	}
}
