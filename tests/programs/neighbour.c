/* A second unit, so that the tables of the first do not start at offset 0. */
#include "inlined.h"

FRAME void neighbour(void)
{
	if (__builtin_expect(spins == 3, 0))
		abort();
	exit_after_ms(spins);
}

/* With --gc-sections its DWARF stays behind at address 0, long enough to reach live code. */
void dropped(void)
{
	__asm__ volatile(".fill 40000");
	innermost();
}
