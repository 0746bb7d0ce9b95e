/*
 * One call site alternates between a frame of 256 KiB and two that lie where it was. They leave
 * its return address in their buffers, so it seems to be there still.
 */
#include <time.h>

#include "spin.h"

FRAME void leaf(volatile char *buffer)
{
	for (volatile int n = 0; n < 1000000; n++)
		buffer[0] = 0;
}

FRAME void large(void)
{
	volatile char buffer[256 << 10];

	for (unsigned n = 0; n < sizeof(buffer); n += 1024)
		buffer[n] = 0;
	leaf(buffer);
}

FRAME void inner(void)
{
	volatile char buffer[200 << 10];

	leaf(buffer);
}

FRAME void outer(void)
{
	volatile char buffer[100 << 10];

	buffer[0] = 0;
	inner();
}

static void (*volatile const functions[])(void) = {large, outer};

int main(void)
{
	for (volatile int turn = 0; clock() < 2 * CLOCKS_PER_SEC; turn++)
		functions[turn % 2]();
}
