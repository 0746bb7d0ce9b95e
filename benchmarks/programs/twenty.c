/*
 * Spins under exactly 20 frames: three of glibc's start, main, 15 levels and the leaf. It returns
 * to main every 20 µs, and takes one of 64 paths with other contents in every frame, so that
 * consecutive samples have little in common.
 *
 * The leaf only reads the clock. A jump in it is time that an interrupt has taken. Each byte on
 * standard input is answered with the share of time that was lost so since the one before.
 */
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define FRAME static __attribute__((noipa))
#define INLINE static inline __attribute__((always_inline))

#define LEAF_NS 20000
#define SHORTEST_GAP_NS 400
#define LONGEST_GAP_NS 200000 /* beyond it, another task or another guest has had the CPU */

static double ticks_per_ns = 1;
static uint64_t last, watched, lost;
static volatile sig_atomic_t is_asked;

static uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

/* With no call, which would be a 21st frame. */
INLINE uint64_t ticks(void)
{
#if defined(__x86_64__)
	return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
	uint64_t count;

	__asm__ volatile("isb; mrs %0, cntvct_el0" : "=r"(count));
	return count;
#else
#error "this benchmark reads the counters of x86_64 and arm64"
#endif
}

FRAME void leaf(uint64_t path)
{
	uint64_t shortest = SHORTEST_GAP_NS * ticks_per_ns, longest = LONGEST_GAP_NS * ticks_per_ns;
	uint64_t end = ticks() + LEAF_NS * ticks_per_ns;

	while (last < end) {
		uint64_t now = ticks(), gap = now - last;

		last = now;
		watched += gap < longest ? gap : 0;
		lost += gap > shortest && gap < longest ? gap : 0;
	}
}

#define LEVEL(name, callee) \
	FRAME void name(uint64_t path) \
	{ \
		volatile uint64_t locals[10]; \
		locals[0] = path; \
		callee(path); \
		locals[9] = locals[0]; \
	}
#define PAIR(n, callee) LEVEL(left_##n, callee) LEVEL(right_##n, callee)
#define EITHER(n) (path >> (57 + n) & 1 ? left_##n : right_##n)

PAIR(1, leaf) PAIR(2, EITHER(1)) PAIR(3, EITHER(2))
PAIR(4, EITHER(3)) PAIR(5, EITHER(4)) PAIR(6, EITHER(5))
LEVEL(level_7, EITHER(6)) LEVEL(level_8, level_7) LEVEL(level_9, level_8)
LEVEL(level_10, level_9) LEVEL(level_11, level_10) LEVEL(level_12, level_11)
LEVEL(level_13, level_12) LEVEL(level_14, level_13) LEVEL(level_15, level_14)

static void ask(int signal) { is_asked = 1; }

int main(void)
{
	uint64_t start_ns = now_ns(), start = ticks();
	char request;

	usleep(100000);
	ticks_per_ns = (double)(ticks() - start) / (now_ns() - start_ns);
	signal(SIGIO, ask);
	fcntl(0, F_SETOWN, getpid());
	fcntl(0, F_SETFL, O_ASYNC | O_NONBLOCK);
	dprintf(1, "ready\n");

	for (uint64_t path = 1;; path = path * 6364136223846793005 + 1) {
		level_15(path);
		if (is_asked) {
			is_asked = 0;
			if (read(0, &request, 1) == 1)
				dprintf(1, "%g\n", (double)lost / watched);
			lost = watched = 0;
			last = ticks();
		}
	}
}
