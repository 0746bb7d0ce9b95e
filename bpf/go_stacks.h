/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Which parts of a Go thread's stacks to copy. */
#pragma once

#include "go.h"

/* More than a thread takes of its system stack to start, and less than any callback does. */
#define THREAD_START_BYTES 128

/* Where the callers go on, if they are on another stack than SP. */
struct second_stack {
	u64 low, high;
	u64 is_sp_known; /* so it is the top that has to give way to the limit */
	u64 system_top; /* of a third: a signal may have come on either of Go's */
};

struct plan {
	struct second_stack second;
	struct go_thread go;
	struct user_registers saved;
};

_Static_assert(sizeof(struct plan) <= sizeof(((struct slot *)0)->plan), "no room for the plan");

/* Of a stack that the C library has made, Go knows the top only roughly. */
INLINE u64 system_stack_top(const struct sample *sample, const struct go_thread *thread,
			    u64 thread_top)
{
	u64 sp = thread->goroutine.system_sp;
	u64 top = sample->tid == sample->pid ? sample->initial_sp : thread_top;

	if (top <= sp || is_on_go_stack(sp, thread->system_low, thread->system_high))
		return thread->system_high;
	return top;
}

/* Sets copy_end where Go knows it, and the second stack. On a signal stack, copy_end is set. */
INLINE void plan_go_stacks(struct slot *slot, const struct user_registers *saved, u64 thread_top)
{
	struct sample *sample = &slot->sample;
	struct plan *plan = (void *)slot->plan;
	struct second_stack *second = &plan->second;
	struct go_thread *thread = &plan->go;
	const struct goroutine *g = &thread->goroutine;

	if (!find_go_thread(thread, saved, sample->pid, thread_top))
		return;

	u64 used = *(volatile u64 *)&slot->used & (PAGE_BYTES - 8);
	struct section *section = (void *)sample + used;
	u64 sp = stack_pointer(saved);

	section->tag = SECTION_GOROUTINE;
	section->size = sizeof(*g);
	*(struct goroutine *)(section + 1) = *g;
	slot->used = used + sizeof(*section) + sizeof(*g);

	if (sample->copy_end) {
		second->low = g->high ? g->low : thread->system_low;
		second->high = g->high ?: thread->system_high;
		second->system_top = g->high ? thread->system_high : 0;
	} else if (sp - g->low < g->high - g->low) {
		sample->copy_end = g->high & ~7ULL;
		if (thread->system_high - g->system_sp > THREAD_START_BYTES) {
			second->low = g->system_sp;
			second->high = system_stack_top(sample, thread, thread_top);
			second->is_sp_known = 1;
		}
	} else {
		u64 low = goroutine_sp(thread, saved);

		if (is_on_go_stack(sp, thread->system_low, thread->system_high))
			sample->copy_end = thread->system_high;
		second->low = low ?: g->low;
		second->high = g->high;
		second->is_sp_known = low != 0;
	}
}
