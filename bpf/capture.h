/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Builds a sample of the current task's registers and stacks, and sends it to the ring. */
#pragma once

/* Each source file defines this, for its own map of slots. */
INLINE struct slot *slot_at(u32 number);

#include "new_processes.h"
#include "user_stack.h"

#define LARGEST_RECORD (settings.stack_limit + MAX_FRAMING + LIST_BYTES)

#include "runtimes.h"

MAP(samples);
MAP(counts);

INLINE void fill_slot(void *ctx, const struct state *state, struct slot *slot, u32 number, u32 pid,
		      u64 weight)
{
	struct sample *sample = &slot->sample;
	u64 task = current_task();
	u64 leader = word_at(task + settings.task_leader);

	sample->time = monotonic_ns();
	sample->weight = weight;
	sample->pid = pid;
	sample->tid = thread_id(state, task);
	read_kernel(sample->process_name, sizeof(sample->process_name), leader + settings.task_comm);
	current_comm(sample->thread_name, sizeof(sample->thread_name));
	sample->cgroup = cgroup_id();
	sample->arch = sample->flags = 0;

	long kernel_bytes = kernel_stack(ctx, sample + 1, MAX_KERNEL_FRAMES * 8, 0);

	sample->kernel_frames = kernel_bytes > 0 ? (u64)kernel_bytes / 8 : 0;
	slot->used = sizeof(*sample) + sample->kernel_frames * 8;
	if (has_user_stack(task))
		capture_user(number);
}

INLINE struct counts *own_counts(void)
{
	u32 cpu = current_cpu();

	return map_lookup(MAP_REF(counts), &cpu);
}

INLINE u64 unread_bytes(void)
{
	return ring_query(MAP_REF(samples), RING_UNREAD_BYTES);
}

/* Python reads on a timer; waking it for each record would cost more than unwinding it. */
INLINE int send(void *record, u64 size)
{
	int is_filling = unread_bytes() >= settings.ring_bytes / 4;

	return !ring_output(MAP_REF(samples), record, size, is_filling ? RING_FORCE_WAKEUP : RING_NO_WAKEUP);
}

/* Returns whether the sample was sent. */
INLINE int capture(void *ctx, const struct state *state, u32 slot_number, u32 pid, u64 weight)
{
	struct slot *slot = slot_at(slot_number);
	struct counts *counted = own_counts();
	u64 largest = LARGEST_RECORD;

	if (!slot || !counted)
		return 0;
	mark_if_moved_in(pid);
	counted->taken++;
	/* Checking first avoids a copy that would be discarded, and leaves room for probe events. */
	if (unread_bytes() + largest <= settings.ring_bytes) {
		fill_slot(ctx, state, slot, slot_number, pid, weight);
		if (slot->sample.arch)
			capture_runtimes(slot_number);

		u64 size = *(volatile u64 *)&slot->used;

		if (size <= largest && send(&slot->sample, size))
			return 1;
	}
	counted->lost++;
	return 0;
}

/* `size` includes the bytes that follow the event. Returns whether it was sent. */
INLINE int send_probe_event(struct probe_event *event, u64 size)
{
	if (send(event, size))
		return 1;

	struct counts *counted = own_counts();

	if (counted)
		counted->lost_events++;
	return 0;
}
