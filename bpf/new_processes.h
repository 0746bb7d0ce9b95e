/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Wakes Python when a target starts a program that has not run recently in its cgroup, or is first
 * sampled after a move. A moment later the process, its file, its root and its cgroup may all be
 * gone.
 */
#pragma once

MAP(new_processes);
MAP(recent_programs);

/* Python keeps each such file open for longer than this, so its inode cannot be reused. */
#define RECENT_NS 1000000000ULL

INLINE void report_exec(u32 pid, u64 task)
{
	struct program program = {.cgroup = cgroup_id()};
	struct new_process new_process = {pid, 0, program.cgroup};
	u64 now = monotonic_ns();

	if (settings.mm_exe_file) {
		u64 file = word_at(word_at(task + settings.task_mm) + settings.mm_exe_file);

		program.inode = word_at(file + settings.file_inode);
	} else {
		current_comm(program.name, sizeof(program.name));
	}

	u64 *reported_at = map_lookup(MAP_REF(recent_programs), &program);

	if (reported_at && now - *reported_at < RECENT_NS)
		return;
	map_update(MAP_REF(recent_programs), &program, &now, 0);
	ring_output(MAP_REF(new_processes), &new_process, sizeof(new_process), RING_FORCE_WAKEUP);
}

/* Marks a process at its first sample in the cgroup, so that Python decodes its sideband records. */
INLINE void mark_if_moved_in(u32 pid)
{
	if (settings.scope != SCOPE_CGROUP)
		return;

	u8 *flags = target_flags_address(pid);

	if (!flags || *flags)
		return;
	*flags = TARGET_SAMPLE | TARGET_CHILDREN;

	struct new_process new_process = {pid, 1, cgroup_id()};

	ring_output(MAP_REF(new_processes), &new_process, sizeof(new_process), RING_FORCE_WAKEUP);
}
