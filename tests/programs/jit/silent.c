/* silent CASE: a JIT compiler that describes nothing. Build it with frame pointers. */
#include "../spin.h"
#include <sys/mman.h>
#include <time.h>

typedef void generated(void (*leaf)(void), void *next);

/* Each of these counts down, and calls its first argument. */
#define WORK "mov $30000, %ecx\n 1: dec %ecx\n jnz 1b\n call *%rdi\n"
#define TEMPLATE(name, body) \
	__asm__(".section .rodata\n" #name ":\n" body "\n .fill 64, 1, 0xcc\n .text"); \
	extern const char name[]

TEMPLATE(frameless, "sub $0x208, %rsp\n" WORK "add $0x208, %rsp\n ret");
TEMPLATE(smaller, "sub $0x018, %rsp\n nop\n nop\n nop\n" WORK "add $0x018, %rsp\n ret");
/* A computed jump hides the end of these, and a push of a constant their start. */
#define JUMP_ON "lea 2f(%rip), %rax\n jmp *%rax\n 2:"
TEMPLATE(with_record, "push %rbp\n mov %rsp, %rbp\n push $0\n push $0\n" WORK JUMP_ON "leave\n ret");
TEMPLATE(unclear, "mov $0x208, %eax\n imul $1, %eax\n sub %rax, %rsp\n" WORK JUMP_ON
		  "add $0x208, %rsp\n ret");
TEMPLATE(threaded, WORK "jmp *%rbx");

ASM_FUNCTION(enter, "push %rbx\n sub $0x200, %rsp\n lea come_back(%rip), %rbx\n jmp *%rsi\n"
		    "come_back: add $0x200, %rsp\n pop %rbx\n ret");
generated enter;

static char *code;

FRAME void leaf(void) { SPIN(30000); }
FRAME void later_leaf(void) { SPIN(30000); }

/* These leave a whole chain of old return addresses where the generated code's frame will be. */
FRAME void stale_inner(void) { spins++; }
FRAME void stale_middle(void (*callee)(void)) { callee(); }
FRAME void stale_outer(void) { stale_middle(stale_inner); }

FRAME void run(generated *entry, const char *body, void (*callee)(void), long ms)
{
	clock_t end = clock() + ms * (CLOCKS_PER_SEC / 1000);

	memcpy(code, body, 64);
	while (clock() < end)
		for (int n = 0; n < 100; n++) {
			stale_outer();
			entry(callee, code);
		}
}

FRAME void run_threaded(void)
{
	memcpy(code, threaded, 64);
	for (;;) {
		stale_outer();
		enter(leaf, code);
	}
}

int main(int argc, char **argv)
{
	code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	generated *entry = (generated *)code;

	say_ready();
	CASE("threaded") run_threaded();
	CASE("frameless") run(entry, frameless, leaf, 100000);
	CASE("with_record") run(entry, with_record, leaf, 100000);
	CASE("unclear") run(entry, unclear, leaf, 100000);
	CASE("replaced") {
		run(entry, frameless, leaf, 1);
		wait_for_go();
		run(entry, frameless, leaf, 400);
		run(entry, smaller, later_leaf, 100000);
	}
}
