/* chain [MILLISECONDS] */
#include "spin.h"

FRAME void leaf(void) { SPIN_FOREVER; }
FRAME void middle(void) { leaf(); }
FRAME void outer(void) { middle(); }

int main(int argc, char **argv)
{
	exit_after_ms(argc > 1 ? atol(argv[1]) : 200);
	say_ready();
	outer();
}
