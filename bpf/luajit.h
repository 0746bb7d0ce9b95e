/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Lists no frames yet. */
#pragma once

INLINE enum step luajit_step(struct slot *slot, struct walk *walk)
{
	return STEP_DONE;
}

INLINE void luajit_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
}
