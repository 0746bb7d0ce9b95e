/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Register capture on riscv64 kernels. */
#pragma once

typedef u64 kernel_word;

#define EM_RISCV 243
#define PERF_CONTEXT_PERIOD 256

/* The start of the kernel's struct pt_regs. The PC takes the place of x0, which is zero. */
struct user_registers {
	u64 x[32];
};

INLINE u64 stack_pointer(const struct user_registers *saved)
{
	return saved->x[2];
}

INLINE u64 thread_pointer_register(const struct user_registers *saved)
{
	return saved->x[4];
}

INLINE u64 goroutine_register(const struct user_registers *saved)
{
	return saved->x[27];
}

INLINE int has_syscall_arguments(const struct user_registers *saved, u64 third, u64 fourth)
{
	return saved->x[12] == third && saved->x[13] == fourth;
}

INLINE u16 store_registers(u64 *to, const struct user_registers *saved)
{
	to[0] = 0;
#pragma unroll
	for (int n = 1; n < 32; n++)
		to[n] = saved->x[n];
	to[32] = saved->x[0];
	return EM_RISCV;
}
