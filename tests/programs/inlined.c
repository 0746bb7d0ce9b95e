/* The tests find each function's first line, and the line that is marked as in it. */
#include "inlined.h"

INLINE void inner(void)
{
	spins = 1;
	innermost(); /* in inner */
}

FRAME static void leaf(void)
{
	inner(); /* in leaf */
}

INLINE void between(void)
{
	if (spins != 7)
		leaf(); /* in between */
	spins = 2;
}

FRAME void outer(void)
{
	between(); /* in outer */
}

int main(int argc, char **argv)
{
	if (argc > 1) {
		say_ready();
		wait_for_go();
	}
	exit_after_ms(80);
	outer(); /* in main */
}
