/* private_conventions CASE: assembly without CFI that does not follow the calling convention. */
#include "spin.h"

#define COUNT_DOWN "mov $30000, %ecx\n 1: dec %ecx\n jnz 1b\n"

/* As in x264: only the outer function saves the registers, and the subroutine has no symbol. */
ASM_FUNCTION(saves_all, "push %rbx\n push %rbp\n push %r12\n call .Lsubroutine\n"
			"pop %r12\n pop %rbp\n pop %rbx\n ret");
__asm__(".Lsubroutine:\n" COUNT_DOWN "xor %ebx, %ebx\n mov (%rdi), %rbp\n add $8, %r12\n ret");

/* As in GHC: a stub makes one frame, in which all code runs and jumps to its continuation. */
ASM_FUNCTION(enter, "sub $0x4008, %rsp\n mov %rbx, 0x4000(%rsp)\n mov %rsi, %rbx\n jmp *%rdi");
#define THREADED COUNT_DOWN "sub $16, %rsp\n call leaf\n add $16, %rsp\n jmp *(%rbx)"
ASM_FUNCTION(threaded, THREADED);
ASM_FUNCTION_WITH_CFI(with_second_stack, ".cfi_def_cfa %rbx, 8\n" THREADED);

void saves_all(volatile unsigned long *), enter(void (*)(void), void *);
void threaded(void), with_second_stack(void);

FRAME void leaf(void) { SPIN(30000); }
FRAME void stale(int depth) { depth ? stale(depth - 1) : (void)spins++; }

FRAME void scheduler(void (*code)(void))
{
	static void (*continuation)(void);

	continuation = code;
	stale(2000);
	enter(code, &continuation);
}

int main(int argc, char **argv)
{
	exit_after_ms(200);
	CASE("subroutine") for (;;) saves_all(&spins);
	CASE("threaded") scheduler(threaded);
	CASE("with_second_stack") scheduler(with_second_stack);
}
