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
	struct new_process new_process = {.pid = pid, .program.cgroup = cgroup_id()};
	struct program *program = &new_process.program;
	u64 now = monotonic_ns();

	if (settings.mm_exe_file) {
		u64 file = word_at(word_at(task + settings.task_mm) + settings.mm_exe_file);

		program->inode = word_at(file + settings.file_inode);
	} else {
		current_comm(program->name, sizeof(program->name));
	}

	struct recent_program *recent = map_lookup(MAP_REF(recent_programs), program);
	struct recent_program renewed = {now + RECENT_NS, now};

	if (recent && now < recent->quiet_until) {
		recent->last_exec = now;
		return;
	}
	/*
	 * Python may keep the file of a frequent program for longer, and then extends `quiet_until`.
	 * A name does not show that the file has been replaced.
	 */
	new_process.is_frequent = settings.mm_exe_file && recent && now - recent->last_exec < RECENT_NS;
	map_update(MAP_REF(recent_programs), program, &renewed, 0);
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

	struct new_process new_process = {.pid = pid, .has_moved_in = 1, .program.cgroup = cgroup_id()};

	ring_output(MAP_REF(new_processes), &new_process, sizeof(new_process), RING_FORCE_WAKEUP);
}
