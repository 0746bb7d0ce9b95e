/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Lists no frames yet. */
#pragma once

INLINE enum step perl_step(struct slot *slot, struct walk *walk)
{
	return STEP_DONE;
}

INLINE void perl_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
}
