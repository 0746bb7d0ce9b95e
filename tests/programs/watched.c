/* watched [STACK_BYTES]: two busy processes and a sleeping thread, until standard input ends. */
#include "spin.h"
#include <pthread.h>
#include <sys/prctl.h>

FRAME void shared(long count) { SPIN(count); }
FRAME void heavy(void) { shared(3000000); }
FRAME void light(void) { shared(1000000); }

FRAME void awkward(void) __asm__("\"\033[2J<b>漢字\"");
FRAME void awkward(void) { SPIN_FOREVER; }

FRAME void *listens(void *unused)
{
	wait_for_go();
	exit(0);
}

int main(int argc, char **argv)
{
	volatile char ballast[argc > 1 ? atol(argv[1]) : 1];
	pthread_t thread;

	memset((char *)ballast, 1, sizeof(ballast));
	if (!fork()) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		prctl(PR_SET_NAME, "\033]0;名\a");
		awkward();
	}
	pthread_create(&thread, NULL, listens, NULL);
	say_ready();
	for (;;)
		heavy(), light();
}
