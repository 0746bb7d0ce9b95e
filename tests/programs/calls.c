/* calls CASE [COUNT]: calls whose number and nesting are known by construction. */
#include "spin.h"
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>

#define KEEP_FRAME __asm__ volatile("")

static volatile long total;

FRAME long t_leaf(long n) { return total += n; }
FRAME void t_twice(long n) { t_leaf(n), t_leaf(n); KEEP_FRAME; }
FRAME void between(long n) { t_twice(n); KEEP_FRAME; }
FRAME void t_outer(long n) { between(n), t_leaf(n); KEEP_FRAME; }

FRAME long t_fib(long n)
{
	volatile long sum = n < 2 ? n : t_fib(n - 1) + t_fib(n - 2);

	return sum;
}

static long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Each says how long it took by its own clock, which the probes lie outside of. */
FRAME long t_sleeps(long ms)
{
	long start = now_ns();

	usleep(1000 * ms);
	return now_ns() - start;
}

FRAME void t_waits(void)
{
	for (int n = 0; n < 10; n++) {
		long start = now_ns(), inside = t_sleeps(n ? 2 : 60);

		printf("%ld %ld\n", inside, now_ns() - start);
	}
}

/* Tail calls, where the compiler may make them. */
FRAME long untraced(long n) { t_leaf(n); KEEP_FRAME; return 77; }
FRAME long t_last(long n) { return n + 1; }
FRAME long t_second(long n) { return t_last(2 * n); }
FRAME long t_first(long n) { return t_second(n + 1); }
FRAME long t_to_untraced(long n) { return untraced(n); }
FRAME long t_by_pointer(long (*function)(long), long n) { return function(n); }
FRAME long t_to_library(const char *text) { return atol(text); }

FRAME long t_switch(long n)
{
	switch (n) {
	case 0: return total + 11;
	case 1: return total * 13;
	case 2: return total - 17;
	case 3: return total / 19;
	case 4: return total ^ 23;
	case 5: return total % 29;
	default: return 0;
	}
}

__attribute__((cold)) FRAME void rare(void) { total++; }

FRAME long t_with_cold_part(long n)
{
	if (n == 3) {
		rare();
		t_leaf(n);
		return total + 5;
	}
	return n;
}

long t_loops(long), t_maybe_jumps(long), t_has_data(long);
#ifdef __x86_64__
ASM_FUNCTION_WITH_CFI(t_loops, "dec %rdi\n jnz t_loops\n mov $5, %eax\n ret");
ASM_FUNCTION_WITH_CFI(t_maybe_jumps, "test %rdi, %rdi\n jnz t_last\n mov $-1, %rax\n ret");
ASM_FUNCTION_WITH_CFI(t_has_data, "movzbl 1f(%rip), %eax\n jmp 2f\n 1: .byte 0xc3, 6, 7\n 2: ret");
#endif

static long chosen(long n) { return t_leaf(n) + 1; }
static long spurned(long n) { return -n; }
static void *choose(void) { return total >= 0 ? chosen : spurned; }
long t_ifunc(long) __attribute__((ifunc("choose")));

static jmp_buf landing;
FRAME void t_jumps(void) { usleep(5000); longjmp(landing, 1); }
FRAME void t_left_behind(void) { t_jumps(); KEEP_FRAME; }
FRAME void t_catches(void) { if (!setjmp(landing)) t_left_behind(); t_leaf(1); KEEP_FRAME; }

/* Its call lies deeper than the frames that longjmp has left, so SP alone cannot tell. */
FRAME void deep(void) { volatile char room[4096]; t_leaf(room[0] = 1); KEEP_FRAME; }

static ucontext_t home, coroutines[2];
FRAME void t_yields(int n) { swapcontext(&coroutines[n], &home); KEEP_FRAME; }
FRAME void t_coroutine(int n) { t_yields(n), t_leaf(n), t_yields(n); KEEP_FRAME; }
FRAME void t_resumes(int n) { swapcontext(&home, &coroutines[n]); KEEP_FRAME; }

FRAME void run_coroutines(void)
{
	for (int n = 0; n < 2; n++) {
		getcontext(&coroutines[n]);
		coroutines[n].uc_stack = (stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
		coroutines[n].uc_link = &home;
		makecontext(&coroutines[n], (void (*)(void))t_coroutine, 1, n);
	}
	for (int turn = 0; turn < 6; turn++)
		t_resumes(turn % 2);
}

FRAME void t_handler(int signal) { t_leaf(signal); KEEP_FRAME; }
FRAME void t_raises(void) { raise(SIGUSR1); KEEP_FRAME; }

FRAME void raise_on_a_higher_stack(void)
{
	char room[1 << 16];

	sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof(room)}, NULL);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = t_handler, .sa_flags = SA_ONSTACK}, NULL);
	t_raises();
	KEEP_FRAME;
}

FRAME const char *t_names(int number, const char *text, long wide, void *pointer, unsigned a, int b)
{
	return text;
}

FRAME void *repeat(void *count)
{
	for (long n = 0; n < (long)count; n++)
		t_outer(n);
	return NULL;
}

FRAME void t_exits(void) { printf("%ld\n", total); exit(3); }

/* Until the probes are there, which the byte at a function's entry shows. */
static void await_probe(volatile unsigned char *function)
{
	while (*function != 0xcc)
		usleep(1000);
}

static void *runs_again(void *program)
{
	return (void *)(long)execl(program, program, "awaiting", "5", NULL);
}

static void *outlives_main(void *unused)
{
	return say_ready(), wait_for_go(), NULL;
}

int main(int argc, char **argv)
{
	long count = argc > 2 ? atol(argv[2]) : 1;
	pthread_t threads[4];

	CASE("attached") say_ready(), wait_for_go(), repeat((void *)count);
	CASE("awaiting") await_probe((void *)t_outer), repeat((void *)count);
	CASE("thread-execs") pthread_create(threads, NULL, runs_again, argv[0]), pause();
	CASE("main-exits") pthread_create(threads, NULL, outlives_main, NULL), pthread_exit(NULL);
	CASE("main-exits-later") {
		say_ready(), wait_for_go();
		pthread_create(threads, NULL, outlives_main, NULL), pthread_exit(NULL);
	}
	CASE("nested") repeat((void *)count);
	CASE("recursion") total = t_fib(count);
	CASE("waits") return t_waits(), 0;
	CASE("tail") total = t_first(1) + t_to_untraced(1) + t_by_pointer(t_last, 1) +
			     t_by_pointer(untraced, 1) + t_to_library("5") + t_leaf(1);
	CASE("switch") for (long n = 0; n < 7; n++) total += t_switch(n);
	CASE("cold") for (long n = 2; n < 5; n++) total += t_with_cold_part(n);
#ifdef __x86_64__
	CASE("loop") total = t_loops(10) + t_loops(1) + t_maybe_jumps(0) + t_maybe_jumps(1);
	CASE("data") total = t_has_data(0) + t_has_data(0);
#endif
	CASE("ifunc") total = t_ifunc(1) + t_ifunc(2);
	CASE("longjmp") t_catches();
	CASE("longjmp-out") if (!setjmp(landing)) t_left_behind(); else deep();
	CASE("coroutines") run_coroutines();
	CASE("signal") raise_on_a_higher_stack();
	CASE("exit") t_exits();
	CASE("values") {
		static const char untouched[1 << 18] = {[1 << 17] = 'f', 'a', 'r'};
		char text[400] = "";

		t_names(-1, "two \"words\"\n\033[2J", -1L << 20, (void *)0xbeef, -1, 6);
		t_names(2, NULL, 3, NULL, 4, -6);
		t_names(0, untouched + (1 << 17), 0, NULL, 0, 0);
		t_names(0, memset(text, 'x', 399), 0, NULL, 0, 0);
	}
	CASE("threads") {
		for (int n = 0; n < 4; n++)
			pthread_create(&threads[n], NULL, repeat, (void *)count);
		for (int n = 0; n < 4; n++)
			pthread_join(threads[n], NULL);
	}
	CASE("fork") {
		if (!fork())
			return say_ready(), wait_for_go(), repeat((void *)count), 0;
		wait(NULL);
	}
	CASE("fork-left-out") {
		volatile unsigned char *code = (void *)t_leaf;

		t_leaf(1);
		if (fork())
			return wait(NULL), 0;
		for (int tries = 0; *code == 0xcc && tries < 10000; tries++)
			t_leaf(1), usleep(1000);
		return puts(*code == 0xcc ? "probed" : "clean"), 0;
	}
	CASE("dlopen") {
		long (*plugged)(long) = dlsym(dlopen(getenv("PLUGIN"), RTLD_NOW), "t_plugged");

		await_probe((void *)plugged);
		while (count--)
			total += plugged(1);
	}
	printf("%ld\n", total);
}
