/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reads a task_struct, using the offsets in the settings. */
#pragma once

#define PF_EXITING 0x00000004
#define PF_KTHREAD 0x00200000

/* A struct upid is a number and a pointer to its namespace. */
#define UPID_BYTES (2 * sizeof(kernel_word))

MAP(cpu_numbers);

/* bpf_get_smp_processor_id() returns 0 on every CPU in Linux 6.12 for riscv64. */
INLINE u32 current_cpu(void)
{
	u32 only = 0;
	u32 *number = map_lookup(MAP_REF(cpu_numbers), &only);

	return number ? *number : 0;
}

INLINE u64 word_at(u64 address)
{
	kernel_word value;

	read_kernel(&value, sizeof(value), address);
	return value;
}

INLINE u32 u32_at(u64 address)
{
	u32 value;

	read_kernel(&value, sizeof(value), address);
	return value;
}

INLINE u64 upid_at_level(u64 pid, u64 level)
{
	return pid + settings.pid_numbers + level * UPID_BYTES;
}

/* A thread's id as the profiler sees it: 0 outside the profiler's PID namespace. */
INLINE u32 thread_id(const struct state *state, u64 task)
{
	if (!state->pid_level)
		return u32_at(task + settings.task_pid);

	u64 pid = word_at(task + settings.task_pid_struct);
	u64 upid = upid_at_level(pid, state->pid_level);

	if (u32_at(pid + settings.pid_level) < state->pid_level ||
	    word_at(upid + sizeof(kernel_word)) != state->pid_namespace)
		return 0;
	return u32_at(upid);
}

INLINE u32 process_id(const struct state *state, u64 task)
{
	if (!state->pid_level)
		return u32_at(task + settings.task_tgid);
	return thread_id(state, word_at(task + settings.task_leader));
}

INLINE u64 cgroup_id(void)
{
	return settings.has_cgroups ? current_cgroup() : 0;
}

/*
 * Inside exit, and inside exec until the new program is mapped, the registers
 * and the address space do not belong together.
 */
INLINE int has_user_stack(u64 task)
{
	return !(u32_at(task + settings.task_flags) & (PF_EXITING | PF_KTHREAD)) &&
	       word_at(word_at(task + settings.task_mm) + settings.mm_end_code);
}

/*
 * glibc and musl keep a thread's own data just above its stack. The thread pointer
 * points there; under glibc, so does the address at which the thread's id is cleared.
 */
INLINE u64 thread_data(u64 task, const struct user_registers *saved)
{
	u64 address = thread_pointer_register(saved);

	if (settings.task_thread_pointer)
		address = word_at(task + settings.task_thread_pointer);
	if (!address && settings.task_tid_address)
		address = word_at(task + settings.task_tid_address);
	return address;
}

/* Returns 0 unless `sp` is on the alternate signal stack. */
INLINE u64 alternate_stack_top(u64 task, u64 sp)
{
	u64 base = word_at(task + settings.task_alternate_stack);
	u64 size = word_at(task + settings.task_alternate_stack + sizeof(kernel_word));

	return sp - base < size ? base + size : 0;
}
