/* The native links in the chains of chains.lua. */
#include <stdlib.h>
#include <unistd.h>

volatile unsigned long sink;

void native_spin(int rounds)
{
	for (int n = 0; n < rounds; n++)
		sink += n;
}

void native_relay(void (*callback)(void))
{
	callback();
	sink++;
}

void native_allocate(void)
{
	void *volatile block = malloc(4 << 20);

	free(block);
}

void native_block(void)
{
	char byte;

	sink += read(0, &byte, 1);
}
