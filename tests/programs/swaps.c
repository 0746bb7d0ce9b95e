/*
 * swaps ROUNDS FIRST SECOND: loads two libraries in turn, which thus share an address. They are
 * builds of this file with -DNAME. It does that many rounds for each byte on standard input.
 */
#include "spin.h"

#include <dlfcn.h>

#ifdef NAME
FRAME static void NAME(void) { SPIN(100000); }
FRAME void run(void) { NAME(); }
#else
static inline __attribute__((always_inline)) void call(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);

	((void (*)(void))dlsym(library, "run"))();
	dlclose(library);
}

FRAME void calls_first(const char *path) { call(path); }
FRAME void calls_second(const char *path) { call(path); }
FRAME void in_the_program(void) { SPIN(50000); }

int main(int argc, char **argv)
{
	for (;;) {
		say_ready();
		wait_for_go();
		for (long n = atol(argv[1]); n; n--) {
			calls_first(argv[2]);
			calls_second(argv[3]);
			in_the_program();
		}
	}
}
#endif
