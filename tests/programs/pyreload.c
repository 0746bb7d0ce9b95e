/* Loads libpython twice, at different addresses, and runs another function each time. */
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>

static void run(const char *name)
{
	void *python = dlopen("libpython3.11.so.1.0", RTLD_NOW | RTLD_GLOBAL);
	void (*finalize)(void) = dlsym(python, "Py_Finalize");
	char source[200];

	sprintf(source, "import time\ndef %s(end):\n while time.process_time() < end: pass\n"
			"%s(time.process_time() + 1.5)", name, name);
	((void (*)(int))dlsym(python, "Py_InitializeEx"))(0);
	((int (*)(const char *))dlsym(python, "PyRun_SimpleString"))(source);
	finalize();
	dlclose(python);
	mmap((void *)((long)finalize & -4096), 4096, 0, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
}

int main(void)
{
	puts("ready");
	fflush(stdout);
	getchar();
	run("first");
	run("second");
}
