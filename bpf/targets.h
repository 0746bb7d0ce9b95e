/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Which processes are sampled, and how that follows fork and exec. */
#pragma once

MAP(targets);
MAP(target_cgroup);

INLINE u8 *target_flags_address(u32 pid)
{
	u32 index = pid / PIDS_PER_BLOCK;
	u8 *block = map_lookup(MAP_REF(targets), &index);

	return block ? block + pid % PIDS_PER_BLOCK : 0;
}

INLINE u8 target_flags(u32 pid)
{
	u8 *flags = target_flags_address(pid);

	return flags ? *flags : 0;
}

/*
 * Takes the current task's pid, which is 0 if it is idle or outside our PID namespace.
 * In the other scopes, the flags only select the sideband records that Python decodes.
 */
INLINE int is_target(u32 pid)
{
	if (settings.scope == SCOPE_MARKED)
		return target_flags(pid) & TARGET_SAMPLE;
	if (settings.scope == SCOPE_CGROUP)
		return pid && is_under_cgroup(MAP_REF(target_cgroup), 0) == 1;
	return pid != 0;
}

INLINE void follow_fork(u32 parent, u32 child)
{
	u8 inherited = target_flags(parent);
	u8 *flags = target_flags_address(child);

	if (flags && child && child != parent)
		*flags = inherited & TARGET_CHILDREN ? inherited & ~TARGET_NEEDED : 0;
}

INLINE void follow_exec(u32 pid)
{
	u8 *flags = target_flags_address(pid);

	if (!flags)
		return;
	if (*flags & TARGET_AFTER_EXEC)
		*flags ^= TARGET_AFTER_EXEC | TARGET_SAMPLE;
	else if (settings.scope != SCOPE_MARKED && is_target(pid))
		*flags |= TARGET_SAMPLE | TARGET_CHILDREN;
}

INLINE void mark_as_needed(u32 pid)
{
	u8 *flags = target_flags_address(pid);

	/* Neighbouring pids share a cache line, so it is written only once. */
	if (flags && *flags && !(*flags & TARGET_NEEDED))
		*flags |= TARGET_NEEDED;
}
