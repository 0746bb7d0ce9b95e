/*
 * Single-steps itself through a first, lazily bound call to abs, and
 * dwells in the trap handler, so that each instruction is the interrupted PC of some sample.
 */
#include "spin.h"
#include <ucontext.h>

extern char __executable_start, etext;

FRAME void dwell(int number, siginfo_t *info, void *context)
{
	char *pc = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
	int in_program = &__executable_start <= pc && pc < &etext;

	SPIN(in_program ? 10000000 : 400000);
}

void calls_abs(void);
ASM_FUNCTION_WITH_CFI(calls_abs,
	"pushf\n .cfi_def_cfa_offset 16\n"
	"pushf\n .cfi_def_cfa_offset 24\n orq $0x100, (%rsp)\n popf\n .cfi_def_cfa_offset 16\n"
	"call abs@plt\n"
	"popf\n .cfi_def_cfa_offset 8\n ret");

int main(void)
{
	struct sigaction action = {.sa_sigaction = dwell, .sa_flags = SA_SIGINFO};

	sigaction(SIGTRAP, &action, NULL);
	calls_abs();
	return 0;
}
