/* tails CASE: traced functions that end in a tail call. With -DLIBRARY, only the one for that. */
#include "spin.h"
#include <setjmp.h>
#include <stdio.h>
#include <time.h>

#define MS 20
#define ROUNDS 400000

int t_exported(void);

#ifdef LIBRARY
int t_exported(void) { return usleep(getpid() ? 1000 * MS : 0); }
#else
static volatile long total;
static jmp_buf landing;

FRAME int unlock(void) { return total++, 7; }
FRAME int t_flush(void) { return total += 2, unlock(); }
FRAME int t_commit(void) { return total++, usleep(1000 * MS); }
FRAME int wrapper(void) { return total++, t_commit(); }
FRAME int nap(void) { return usleep(1000 * MS), total++, 7; }
FRAME int idle(void) { return usleep(300000); }
FRAME int leaves(void) { longjmp(landing, 1); }
FRAME int t_abandoned(void) { return total++, leaves(); }
FRAME void dispatch(int (*function)(void)) { total += function(); }

/* It calls t_flush on request. Either way, it passes that call's return site. */
void join(long);
#ifdef __x86_64__
ASM_FUNCTION_WITH_CFI(join, "push %rbx\n .cfi_def_cfa_offset 16\n test %rdi, %rdi\n jz 1f\n"
			    "call t_flush\n 1: return_site: pop %rbx\n .cfi_def_cfa_offset 8\n ret");
extern volatile unsigned char return_site[];
#endif

/* Until a probe is where this call will return to. */
FRAME int await_probe(void)
{
	volatile unsigned char *site = __builtin_return_address(0);

	for (int tries = 0; *site != 0xcc && tries < 3000; tries++)
		usleep(1000);
	return usleep(1000 * MS);
}

/* These jump at their first instruction, so no probe can be set between entry and tail call. */
FRAME int t_awaits(void) { return await_probe(); }
FRAME int t_brief(void) { return getpid(); }
FRAME int t_naps(void) { return nap(); }
FRAME int t_unlocks(void) { return unlock(); }

static long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

int main(int argc, char **argv)
{
	CASE("hot") {
		for (int n = 0; n < ROUNDS; n++)
			total += unlock();
		total += t_flush();
	}
	CASE("library") for (int n = 0; n < 5; n++) total += t_commit();
	CASE("wrapper") for (int n = 0; n < 5; n++) total += wrapper();
#ifdef IMPORTS
	CASE("attached") say_ready(), wait_for_go(), argv[1] = "imported";
	CASE("imported") for (int n = 0; n < 5; n++) total += t_exported();
#endif
	CASE("pointer") for (int n = 0; n < 5; n++) dispatch(t_awaits);
	CASE("missed") dispatch(t_brief), usleep(100000), dispatch(idle);
	CASE("callback") {
		long start = now_ns();

		dispatch(t_naps);
		printf("%ld\n", now_ns() - start);
		dispatch(nap);
	}
	CASE("hot-callback") {
		dispatch(t_unlocks);
		for (int n = 0; n < 100 * ROUNDS; n++)
			total += unlock();
	}
	CASE("longjmp") {
		dispatch(t_awaits);
		if (!setjmp(landing))
			dispatch(t_abandoned);
		dispatch(idle);
	}
#ifdef __x86_64__
	CASE("join") {
		long rounds = 0;

		for (join(1); *return_site == 0xcc && rounds < ROUNDS; rounds++)
			join(0);
		for (int n = 0; n < ROUNDS; n++)
			join(0);
		printf("%ld\n", rounds);
	}
#endif
	return 0;
}
#endif
