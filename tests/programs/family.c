/* family CASE: threads and children. Some cases wait for a byte on standard input. */
#include "spin.h"
#include <dlfcn.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <ucontext.h>

#define WORK 400000000

FRAME void in_parent(void) { SPIN(WORK); }
FRAME void in_child(void) { SPIN(WORK); }
FRAME void in_grandchild(void) { SPIN(WORK); }
FRAME void in_thread(void) { SPIN(WORK); }
FRAME void in_coroutine(void) { SPIN(8UL * WORK); }

FRAME void *worker(void *waits)
{
	prctl(PR_SET_NAME, "worker");
	if (waits)
		wait_for_go();
	in_thread();
	return NULL;
}

FRAME void *nothing(void *unused) { return NULL; }

FRAME void run_thread(void *(*function)(void *))
{
	pthread_t thread;

	pthread_create(&thread, NULL, function, NULL);
	pthread_join(thread, NULL);
}

FRAME void forks(int child_waits)
{
	if (!fork()) {
		if (child_waits) {
			say_ready();
			wait_for_go();
		}
		in_child();
		if (!fork())
			in_grandchild();
		wait(NULL);
		_exit(0);
	}
	wait(NULL);
	in_parent();
}

/* Its stack is the lowest part of a large, readable block. */
FRAME void runs_coroutine(void)
{
	static char block[4 << 20];
	static ucontext_t back, coroutine;

	memset(block, 1, sizeof(block));
	getcontext(&coroutine);
	coroutine.uc_stack = (stack_t){.ss_sp = block, .ss_size = 64 << 10};
	coroutine.uc_link = &back;
	makecontext(&coroutine, in_coroutine, 0);
	swapcontext(&back, &coroutine);
}

FRAME void runs_plugin(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);
	void (*run)(void) = dlsym(library, "run");

	if (write(1, &run, sizeof(run)) < 0)
		abort();
	run();
	dlclose(library);
}

FRAME void runs_again(const char *path)
{
	say_ready();
	wait_for_go();
	runs_plugin(path);
}

int main(int argc, char **argv)
{
	pthread_t thread;

	CASE("fork") forks(0);
	CASE("child-before") forks(1);
	CASE("born-later") {
		say_ready();
		wait_for_go();
		run_thread(worker);
		forks(0);
	}
	CASE("main-exits") {
		pthread_create(&thread, NULL, worker, argv[2]);
		say_ready();
		pthread_exit(NULL);
	}
	CASE("thread-churn") for (int i = 0; i < 10000; i++) run_thread(nothing);
	CASE("exec") {
		in_parent();
		execv(argv[2], argv + 2);
	}
	CASE("late-plugin") {
		say_ready();
		wait_for_go();
		runs_plugin(argv[2]);
	}
	CASE("reload") {
		say_ready();
		wait_for_go();
		runs_plugin(argv[2]);
		runs_again(argv[2]);
	}
	CASE("coroutine") runs_coroutine();
	CASE("plugins") for (int i = 2; i < argc; i++) runs_plugin(argv[i]);
	return 0;
}
