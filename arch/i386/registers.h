/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Register capture on i386 kernels. */
#pragma once

typedef u32 kernel_word;

#define PERF_CONTEXT_PERIOD 68

/* The kernel's struct pt_regs. */
struct user_registers {
	u32 bx, cx, dx, si, di, bp, ax, ds, es, fs, gs, orig_ax, ip, cs, flags, sp, ss;
};

INLINE u64 stack_pointer(const struct user_registers *saved)
{
	return saved->sp;
}

INLINE u64 thread_pointer_register(const struct user_registers *saved)
{
	return 0;
}

INLINE u64 goroutine_register(const struct user_registers *saved)
{
	return 0;
}

INLINE int has_syscall_arguments(const struct user_registers *saved, u64 third, u64 fourth)
{
	return saved->dx == third && saved->si == fourth;
}

INLINE u16 store_registers(u64 *to, const struct user_registers *saved)
{
	to[0] = saved->ax;
	to[1] = saved->cx;
	to[2] = saved->dx;
	to[3] = saved->bx;
	to[4] = saved->sp;
	to[5] = saved->bp;
	to[6] = saved->si;
	to[7] = saved->di;
	to[8] = saved->ip;
	return EM_386;
}
