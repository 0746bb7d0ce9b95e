/* Spins under one frame of 600 KiB, and then under 20 frames of 25 KiB that lie where it was. */
#include <time.h>

#include "spin.h"

FRAME void leaf(clock_t ticks)
{
	for (clock_t end = clock() + ticks; clock() < end;)
		for (volatile int n = 0; n < 1000000; n++)
			;
}

FRAME void large(void)
{
	volatile char buffer[600 << 10];

	for (unsigned n = 0; n < sizeof(buffer); n += 1024)
		buffer[n] = 0;
	for (int round = 0; round < 50; round++) {
		leaf(CLOCKS_PER_SEC / 100);
		leaf(CLOCKS_PER_SEC / 50); /* another return address */
	}
}

FRAME void small(int depth)
{
	volatile char buffer[25 << 10];

	buffer[0] = 0;
	if (depth > 1)
		small(depth - 1);
	else
		leaf(CLOCKS_PER_SEC / 4);
}

int main(void)
{
	large();
	small(20);
}
