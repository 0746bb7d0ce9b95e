/* frames CASE: frames of unusual shapes. */
#include "spin.h"
#include <alloca.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <time.h>

FRAME void leaf(void) { SPIN_FOREVER; }
FRAME void use(volatile void *memory) {}

FRAME void reads_zeros(void)
{
	static char zeros[1 << 20];
	int fd = open("/dev/zero", O_RDONLY);

	while (read(fd, zeros, sizeof(zeros)) > 0)
		;
}

FRAME void reads_clock(void)
{
	for (struct timespec now;;)
		clock_gettime(CLOCK_MONOTONIC, &now);
}

/* Neighbours with no padding, whose frames differ where they meet. */
void ends_in_call(void), spins_at_entry(void);
ASM_FUNCTION_WITH_CFI(ends_in_call, "sub $40, %rsp\n .cfi_def_cfa_offset 48\n call leaf");
ASM_FUNCTION_WITH_CFI(spins_at_entry, "jmp spins_at_entry");

FRAME void realigned(int size)
{
	volatile char aligned[64] __attribute__((aligned(256)));

	use(aligned);
	use(alloca(size));
	leaf();
	use(aligned);
}

FRAME void with_alloca(int size)
{
	use(alloca(size));
	realigned(size);
}

/* As in OpenSSL: the old SP is in a scratch register or on the stack, and rbp holds data. */
#define REALIGN_KEEPING_SP_IN(reg) \
	"mov %rsp, %" reg "\n .cfi_def_cfa_register %" reg "\n" \
	"push %rbp\n .cfi_offset %rbp, -16\n" \
	"sub $1000, %rsp\n and $-256, %rsp\n movabs $0x1234567812345678, %rbp\n"
void cfa_in_rax(void), cfa_in_r9(void), cfa_in_memory(void), return_in_rdi(void);
ASM_FUNCTION_WITH_CFI(cfa_in_rax, REALIGN_KEEPING_SP_IN("rax") "1: jmp 1b");
ASM_FUNCTION_WITH_CFI(cfa_in_r9, REALIGN_KEEPING_SP_IN("r9") "1: jmp 1b");
ASM_FUNCTION_WITH_CFI(cfa_in_memory, REALIGN_KEEPING_SP_IN("rax")
	"mov %rax, 16(%rsp)\n"
	".cfi_escape 0x0f, 5, 0x77, 16, 0x06, 0x23, 8\n" /* CFA = *(rsp + 16) + 8 */
	"xor %eax, %eax\n call leaf");
ASM_FUNCTION_WITH_CFI(return_in_rdi,
	"pop %rdi\n .cfi_def_cfa_offset 0\n .cfi_register %rip, %rdi\n movq $0, -8(%rsp)\n 1: jmp 1b");

/* No table entry and no frame: following rbp would skip all up to the last frame record. */
void bare_leaf(void);
ASM_FUNCTION(bare_leaf, "push %rbx\n 1: jmp 1b");
FRAME void calls_bare_leaf(void) { bare_leaf(); }

/* Its own frame hangs on rbp, so it needs the value that its callee saved. */
FRAME void needs_rbp(void (*function)(void), int size)
{
	use(alloca(size));
	function();
}

FRAME void vforks(void)
{
	for (;;) {
		if (!vfork())
			_exit(0);
		wait(NULL);
	}
}

FRAME void huge_frame(void)
{
	volatile char untouched[128 << 10];

	use(untouched);
	leaf();
}

FRAME void recurse(int depth, int frame_bytes)
{
	use(alloca(frame_bytes));
	if (depth > 1)
		recurse(depth - 1, frame_bytes);
	else
		leaf();
}

/* Tables that cannot be followed. Each is on the stack for a while; then the program goes on. */
FRAME void brief_leaf(void) { SPIN(200000000); }
#define CALL_BRIEF_LEAF "push %rbp\n mov %rsp, %rbp\n call brief_leaf\n pop %rbp\n ret"
void unknown_opcode(void), cut_operand(void);
ASM_FUNCTION_WITH_CFI(unknown_opcode, ".cfi_escape 0x3f\n" CALL_BRIEF_LEAF);
ASM_FUNCTION_WITH_CFI(cut_operand, ".cfi_escape 0x0f, 100\n" CALL_BRIEF_LEAF);

int main(int argc, char **argv)
{
	CASE("unknown-opcode") unknown_opcode();
	CASE("cut-operand") cut_operand();
	exit_after_ms(200);
	CASE("system-call") reads_zeros();
	CASE("vdso") reads_clock();
	CASE("ends_in_call") ends_in_call();
	CASE("spins_at_entry") spins_at_entry();
	CASE("realigned") with_alloca(argc * 100);
	CASE("cfa_in_rax") needs_rbp(cfa_in_rax, argc);
	CASE("cfa_in_r9") needs_rbp(cfa_in_r9, argc);
	CASE("cfa_in_memory") needs_rbp(cfa_in_memory, argc);
	CASE("return_in_rdi") needs_rbp(return_in_rdi, argc);
	CASE("bare_leaf") needs_rbp(calls_bare_leaf, argc);
	CASE("vfork") vforks();
	CASE("huge-frame") huge_frame();
	CASE("recursion") {
		exit_after_ms(1000); /* few such samples fit in the ring while the profiler warms up */
		recurse(atoi(argv[2]), atoi(argv[3]));
	}
	leaf();
}
