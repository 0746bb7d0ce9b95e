/* Programs here have a stack that is known by construction, and spin in it. */
#pragma once
#undef _GNU_SOURCE
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

/* A function that keeps its name and its frame. Tail calls are off in the compiler's flags. */
#define FRAME __attribute__((noipa, used))

static volatile unsigned long spins;

#define SPIN_FOREVER for (;;) spins++
#define SPIN(count) for (unsigned long left = (count); left; left--) __asm__ volatile("")

static inline void leave(int signal) { _exit(0); }

/* By CPU time, so that a busy machine gives as many samples as an idle one. */
static inline void exit_after_ms(long ms)
{
	struct itimerval timer = {.it_value = {ms / 1000, ms % 1000 * 1000}};

	signal(SIGPROF, leave);
	setitimer(ITIMER_PROF, &timer, NULL);
}

static inline void say_ready(void)
{
	if (write(1, "ready\n", 6) != 6)
		abort();
}

static inline void wait_for_go(void)
{
	char go;

	if (read(0, &go, 1) != 1)
		exit(0);
}

#define ASM_FUNCTION(name, body) \
	__asm__(".text\n.globl " #name "\n.type " #name ", @function\n" #name ":\n" body \
		"\n.size " #name ", . - " #name)
#define ASM_FUNCTION_WITH_CFI(name, body) \
	ASM_FUNCTION(name, ".cfi_startproc\n" body "\n.cfi_endproc")

#define CASE(name) if (!strcmp(argv[1], name))
