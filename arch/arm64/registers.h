/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Register capture on arm64 kernels, for their 32-bit tasks too. */
#pragma once

typedef u64 kernel_word;

#define EM_AARCH64 183
#define PERF_CONTEXT_PERIOD 272
#define PSTATE_32_BIT 0x10

/* The start of the kernel's struct pt_regs. */
struct user_registers {
	u64 x[31], sp, pc, pstate;
};

INLINE u64 stack_pointer(const struct user_registers *saved)
{
	return saved->pstate & PSTATE_32_BIT ? (u32)saved->x[13] : saved->sp;
}

INLINE u64 thread_pointer_register(const struct user_registers *saved)
{
	return 0;
}

INLINE u64 goroutine_register(const struct user_registers *saved)
{
	return saved->x[28];
}

/* From the thread pointer, in a program whose only thread-local data is Go's. */
#define GO_THREAD_LOCAL 16

INLINE u64 go_kept_sp(const struct user_registers *saved)
{
	return saved->x[20];
}

INLINE int has_syscall_arguments(const struct user_registers *saved, u64 third, u64 fourth)
{
	return saved->x[2] == third && saved->x[3] == fourth;
}

INLINE u16 store_registers(u64 *to, const struct user_registers *saved)
{
	if (saved->pstate & PSTATE_32_BIT) {
#pragma unroll
		for (int n = 0; n < 15; n++)
			to[n] = (u32)saved->x[n];
		to[15] = (u32)saved->pc;
		to[16] = (u32)saved->pstate;
		return EM_ARM;
	}
#pragma unroll
	for (int n = 0; n < 31; n++)
		to[n] = saved->x[n];
	to[31] = saved->sp;
	to[32] = saved->pc;
	return EM_AARCH64;
}
