/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Which processes are sampled, and how that follows fork and exec. */
#pragma once

MAP(targets);
MAP(target_cgroup);

INLINE u8 *target_mark(u32 pid)
{
	u32 index = pid / PIDS_PER_BLOCK;
	u8 *block = map_lookup(MAP_REF(targets), &index);

	return block ? block + pid % PIDS_PER_BLOCK : 0;
}

INLINE u8 marks_of(u32 pid)
{
	u8 *mark = target_mark(pid);

	return mark ? *mark : 0;
}

/*
 * Of the current task, whose pid is 0 if it is idle or beyond our PID namespace.
 * In the wider scopes, marks only tell Python whose mappings to follow.
 */
INLINE int is_target(u32 pid)
{
	if (settings.scope == SCOPE_MARKED)
		return marks_of(pid) & TARGET_SAMPLE;
	if (settings.scope == SCOPE_CGROUP)
		return pid && is_under_cgroup(MAP_REF(target_cgroup), 0) == 1;
	return pid != 0;
}

INLINE void follow_fork(u32 parent, u32 child)
{
	u8 inherited = marks_of(parent);
	u8 *mark = target_mark(child);

	if (mark && child && child != parent)
		*mark = inherited & TARGET_CHILDREN ? inherited : 0;
}

INLINE void follow_exec(u32 pid)
{
	u8 *mark = target_mark(pid);

	if (!mark)
		return;
	if (*mark & TARGET_AFTER_EXEC)
		*mark ^= TARGET_AFTER_EXEC | TARGET_SAMPLE;
	else if (settings.scope != SCOPE_MARKED && is_target(pid))
		*mark = TARGET_SAMPLE | TARGET_CHILDREN;
}
