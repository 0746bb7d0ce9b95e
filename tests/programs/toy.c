/* toy SCRIPT: the interpreter for which CONTRIBUTING.md adds a runtime. */
#include "spin.h"

char toy_script[32];

FRAME void toy_evaluate(void)
{
	for (;;)
		SPIN(1000000);
}

int main(int argc, char **argv)
{
	strncpy(toy_script, argv[1], sizeof(toy_script) - 1);
	exit_after_ms(600); /* the script's name can be read only while the process is alive */
	toy_evaluate();
}
