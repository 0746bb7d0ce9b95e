/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Register capture on x86_64 kernels, for their 32-bit tasks too. */
#pragma once

typedef u64 kernel_word;

#define EM_X86_64 62
#define PERF_CONTEXT_PERIOD 168
#define USER32_CS 0x23

/* The kernel's struct pt_regs. */
struct user_registers {
	u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	u64 orig_ax, ip, cs, flags, sp, ss;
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
	return saved->r14;
}

/* From the thread pointer, in a program whose only thread-local data is Go's. */
#define GO_THREAD_LOCAL -8

INLINE u64 go_kept_sp(const struct user_registers *saved)
{
	return saved->r12;
}

INLINE int has_syscall_arguments(const struct user_registers *saved, u64 third, u64 fourth)
{
	return saved->dx == third && saved->r10 == fourth;
}

INLINE u16 store_registers(u64 *to, const struct user_registers *saved)
{
	if ((u16)saved->cs == USER32_CS) {
		to[0] = (u32)saved->ax;
		to[1] = (u32)saved->cx;
		to[2] = (u32)saved->dx;
		to[3] = (u32)saved->bx;
		to[4] = (u32)saved->sp;
		to[5] = (u32)saved->bp;
		to[6] = (u32)saved->si;
		to[7] = (u32)saved->di;
		to[8] = (u32)saved->ip;
		return EM_386;
	}
	to[0] = saved->ax;
	to[1] = saved->dx;
	to[2] = saved->cx;
	to[3] = saved->bx;
	to[4] = saved->si;
	to[5] = saved->di;
	to[6] = saved->bp;
	to[7] = saved->sp;
	to[8] = saved->r8;
	to[9] = saved->r9;
	to[10] = saved->r10;
	to[11] = saved->r11;
	to[12] = saved->r12;
	to[13] = saved->r13;
	to[14] = saved->r14;
	to[15] = saved->r15;
	to[16] = saved->ip;
	return EM_X86_64;
}
