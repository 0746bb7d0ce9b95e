/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Wakes Python when a target starts a program that has not run lately in its cgroup, or is first
 * sampled after a move. A moment later the process, its file, its root and its cgroup may all be
 * gone.
 */
#pragma once

MAP(newcomers);
MAP(recent_programs);

/* Python holds each such file for longer than this, so its inode cannot pass to another. */
#define RECENT_NS 1000000000ULL

INLINE void announce_program(u32 pid, u64 task)
{
	struct program program = {.cgroup = cgroup_id()};
	struct newcomer newcomer = {pid, 0, program.cgroup};
	u64 now = monotonic_ns();

	if (settings.mm_exe_file) {
		u64 file = word_at(word_at(task + settings.task_mm) + settings.mm_exe_file);

		program.inode = word_at(file + settings.file_inode);
	} else {
		current_comm(program.name, sizeof(program.name));
	}

	u64 *announced = map_lookup(MAP_REF(recent_programs), &program);

	if (announced && now - *announced < RECENT_NS)
		return;
	map_update(MAP_REF(recent_programs), &program, &now, 0);
	ring_output(MAP_REF(newcomers), &newcomer, sizeof(newcomer), RING_FORCE_WAKEUP);
}

/* From its first sample on, Python has all the records of a process. */
INLINE void mark_if_moved_in(u32 pid)
{
	if (settings.scope != SCOPE_CGROUP)
		return;

	u8 *mark = target_mark(pid);

	if (!mark || *mark)
		return;
	*mark = TARGET_SAMPLE | TARGET_CHILDREN;

	struct newcomer newcomer = {pid, 1, cgroup_id()};

	ring_output(MAP_REF(newcomers), &newcomer, sizeof(newcomer), RING_FORCE_WAKEUP);
}
