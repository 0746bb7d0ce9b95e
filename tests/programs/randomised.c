/* Spins in each kind of code whose address is random, and then prints its mappings. x86_64. */
#include "spin.h"
#include <fcntl.h>
#include <setjmp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>

/* Two loops of `dec %rdi; jnz`, far enough apart to tell. */
static const char loop[] = {0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3};
#define SECOND 0x100

static sigjmp_buf before_fault;

static void recover(int signal) { siglongjmp(before_fault, 1); }

/* While the kernel handles the fault, the PC is in the stack, where there is no code. */
static void jump_to_no_code(void)
{
	char data[1];

	signal(SIGSEGV, recover);
	if (!sigsetjmp(before_fault, 1))
		((void (*volatile)(void))data)();
}

static char *with_loops(int file)
{
	int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_PRIVATE;
	char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, flags, file, 0);

	memcpy(code, loop, sizeof(loop));
	memcpy(code + SECOND, loop, sizeof(loop));
	return code;
}

int main(void)
{
	int file = open("not-elf", O_RDWR | O_CREAT, 0700);

	if (ftruncate(file, 4096))
		abort();
	char *anonymous = with_loops(-1), *in_file = with_loops(file);
	void *loops[] = {anonymous, anonymous + SECOND, in_file, in_file + SECOND};
	struct timespec now;

	while (clock() < CLOCKS_PER_SEC / 2) {
		for (int n = 0; n < 4; n++)
			((void (*)(long))loops[n])(1000000);
		for (int n = 0; n < 10000; n++)
			clock_gettime(CLOCK_MONOTONIC, &now);
		for (int n = 0; n < 5000; n++)
			getppid();
		for (int n = 0; n < 500; n++)
			jump_to_no_code();
	}
	FILE *maps = fopen("/proc/self/maps", "r"), *copy = fopen("maps", "w");

	for (int next; (next = getc(maps)) != EOF;)
		putc(next, copy);
	return 0;
}
