/* Runs the chains from $LIBRARY, which it loads late. */
#include <dlfcn.h>
#include <stdlib.h>

int main(void)
{
	void (*run)(void) = dlsym(dlopen(getenv("LIBRARY"), RTLD_NOW), "goMain");

	run();
	return 1;
}
