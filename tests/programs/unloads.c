/* unloads: for each line of its input, loads that library, runs it and unloads it. */
#include "spin.h"
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
	char path[4096];

	for (say_ready(); fgets(path, sizeof(path), stdin); say_ready()) {
		path[strcspn(path, "\n")] = 0;
		void *library = dlopen(path, RTLD_NOW);
		usleep(100000); /* so that probes are in place */
		((void (*)(void))dlsym(library, "run"))();
		dlclose(library);
	}
	return 0;
}
