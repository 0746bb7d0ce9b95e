/* A library whose code the dynamic loader runs before the program's own. */
#include "spin.h"

static void chosen(void) {}

/* It shares its address with `indirect`, and the shorter name wins. */
FRAME static void (*resolve(void))(void)
{
	SPIN(300000000);
	return chosen;
}

static void indirect(void) __attribute__((ifunc("resolve")));

FRAME __attribute__((constructor)) static void constructor(void)
{
	indirect();
	SPIN(300000000);
}
