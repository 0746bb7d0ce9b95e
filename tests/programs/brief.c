/* brief: lives for MILLISECONDS of CPU time, in a function whose NAME tells its build. */
#include "spin.h"
#include <time.h>

#ifndef MILLISECONDS
#define MILLISECONDS 10
#endif

FRAME void NAME(void) { SPIN(200000); }

int main(void)
{
	while (clock() < MILLISECONDS * (CLOCKS_PER_SEC / 1000))
		NAME();
	return 0;
}
