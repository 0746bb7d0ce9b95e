/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Register capture on 32-bit ARM kernels. */
#pragma once

typedef u32 kernel_word;

#define PERF_CONTEXT_PERIOD 72

/* The start of the kernel's struct pt_regs: r0 to r15, and cpsr. */
struct user_registers {
	u32 r[17];
};

INLINE u64 stack_pointer(const struct user_registers *saved)
{
	return saved->r[13];
}

INLINE u64 thread_pointer_register(const struct user_registers *saved)
{
	return 0;
}

INLINE u64 goroutine_register(const struct user_registers *saved)
{
	return saved->r[10];
}

INLINE int has_syscall_arguments(const struct user_registers *saved, u64 third, u64 fourth)
{
	return saved->r[2] == third && saved->r[3] == fourth;
}

INLINE u16 store_registers(u64 *to, const struct user_registers *saved)
{
#pragma unroll
	for (int n = 0; n < 17; n++)
		to[n] = saved->r[n];
	return EM_ARM;
}
