/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * A task's in_iowait flag, and how to find it without BTF. It cannot be set at will, but its
 * neighbours can. In the mainline kernel they are:
 *
 *   personality | a word of flags | sched_remote_wakeup:1, some that stay 0, in_execve:1, in_iowait:1
 */
#pragma once

MAP(iowait_flag);

#define MAX_PERSONALITY_OFFSET 8192
#define UNUSED_PERSONALITY_BITS 0xf001ff00 /* an exec leaves these alone */

INLINE u32 blocked_state(u64 task)
{
	u32 bit = settings.task_iowait_bit;

	if (bit)
		return u32_at(task + bit / 32 * 4) >> bit % 32 & 1 ? IO : SLEEPING;

	struct iowait_flag *flag = only_entry(MAP_REF(iowait_flag));

	return flag && u32_at(task + flag->offset) & flag->mask ? IO : SLEEPING;
}

/* Runs in a thread whose personality is the marker. */
INLINE int locate_flags(struct iowait_flag *flag, u64 task)
{
	for (u32 offset = 0; offset < MAX_PERSONALITY_OFFSET; offset += 4) {
		if (u32_at(task + offset) == PERSONALITY_MARKER) {
			flag->offset = offset + 8;
			return 1;
		}
	}
	return 0;
}

/* Runs inside an exec by a child of that thread, when in_execve is set. */
INLINE void locate_iowait(struct iowait_flag *flag, u64 task)
{
	u32 personality = u32_at(task + flag->offset - 8);
	u32 flags = u32_at(task + flag->offset) & ~1;

	if ((personality & UNUSED_PERSONALITY_BITS) == PERSONALITY_MARKER)
		flag->mask = (flags & -flags) << 1;
}
