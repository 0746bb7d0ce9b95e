/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Which processes are sampled, and how that follows fork and exec. */
#pragma once

MAP(targets);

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

	if (mark && *mark & TARGET_AFTER_EXEC)
		*mark ^= TARGET_AFTER_EXEC | TARGET_SAMPLE;
}
