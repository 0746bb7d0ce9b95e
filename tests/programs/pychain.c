/* The native links in the chains of pychain.py. */
#include <stdlib.h>
#include <unistd.h>

volatile unsigned long sink;

void native_spin(void)
{
	for (int n = 0; n < 3000000; n++)
		sink += n;
}

void native_relay(void (*callback)(void))
{
	callback();
	sink++;
}

void native_allocate(void)
{
	sink += (unsigned long)malloc(4 << 20);
}

void native_block(void)
{
	char byte;

	sink += read(0, &byte, 1);
}
