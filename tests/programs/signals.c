/* signals CASE: spins inside a signal handler. */
#include "spin.h"
#include <pthread.h>
#include <sys/syscall.h>

#define SA_RESTORER 0x04000000

FRAME void leaf(void) { SPIN_FOREVER; }
FRAME void handler(int number)
{
	volatile char untouched[16 << 10];

	untouched[0] = number;
	leaf();
}

/* Both follow a function whose last row would be wrong for them. */
#define DECOY "sub $72, %rsp\n .cfi_def_cfa_offset 80\n nop"
void traps_at_entry(void), bare_restorer(void);
ASM_FUNCTION_WITH_CFI(decoy, DECOY);
ASM_FUNCTION_WITH_CFI(traps_at_entry, "ud2");
ASM_FUNCTION_WITH_CFI(second_decoy, DECOY);
ASM_FUNCTION(bare_restorer, "mov $15, %rax\n syscall");

/* The CFI is all that tells of this one: its instructions match no known trampoline. */
void odd_restorer(void);
__asm__(".cfi_startproc simple\n .cfi_signal_frame\n"
	".cfi_escape 0x0f, 4, 0x77, 0xa0, 1, 0x06\n" /* CFA = *(rsp + 160) */
	".cfi_escape 0x10, 16, 3, 0x77, 0xa8, 1\n" /* rip at rsp + 168 */
	"nop");
ASM_FUNCTION(odd_restorer, "push $15\n pop %rax\n syscall\n .cfi_endproc");

FRAME void interrupted(void)
{
	__asm__ volatile("nop\n int3\n nop");
}

FRAME void first_handler(int number) { traps_at_entry(); }

static void handle_with(void (*restorer)(void))
{
	struct { void *handler; long flags; void *restorer; long mask; } action = {
		handler, SA_RESTORER, restorer};

	syscall(SYS_rt_sigaction, SIGTRAP, &action, NULL, sizeof(action.mask));
}

FRAME void *on_alternate_stack(void *unused)
{
	stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
	struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};

	sigaltstack(&stack, NULL);
	sigaction(SIGTRAP, &action, NULL);
	interrupted();
	return NULL;
}

int main(int argc, char **argv)
{
	exit_after_ms(200);
	signal(SIGILL, handler);
	signal(SIGTRAP, handler);
	CASE("first-instruction") traps_at_entry();
	CASE("sigaltstack") on_alternate_stack(NULL);
	CASE("sigaltstack-in-thread") {
		pthread_t thread;

		pthread_create(&thread, NULL, on_alternate_stack, NULL);
		pthread_join(thread, NULL);
	}
	CASE("nested") signal(SIGTRAP, first_handler);
	CASE("bare_restorer") handle_with(bare_restorer);
	CASE("odd_restorer") handle_with(odd_restorer);
	interrupted();
}
