/* brief: lives for MILLISECONDS of CPU time, in a function whose NAME tells its build. */
#include "spin.h"
#include <time.h>

#ifndef MILLISECONDS
#define MILLISECONDS 10
#endif

#define MOST_PER_TURN_US 500

FRAME void NAME(void) { SPIN(200000); }

int main(void)
{
	/* Neither a slow start nor a stall of the host, which gives no samples, uses up its time. */
	for (clock_t to_go = MILLISECONDS * 1000L, before = clock(), now; to_go > 0; before = now) {
		NAME();
		now = clock();
		to_go -= now - before < MOST_PER_TURN_US ? now - before : MOST_PER_TURN_US;
	}
	return 0;
}
