/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The capture routine: the current task's registers and stacks, into the ring. */
#pragma once

MAP(samples);
MAP(stack_tops);

/* All of a record but the stack bytes themselves. */
#define MAX_FRAMING                                                                      \
	(sizeof(struct sample) + MAX_KERNEL_FRAMES * 8 +                                 \
	 (MAX_STACK_LIMIT / PAGE_BYTES + 1) * sizeof(struct window))

_Static_assert(sizeof(struct slot) + MAX_FRAMING + PAGE_BYTES <= SLOT_OVERHEAD, "slot too small");

/* The two bounds always hold; they tell the verifier that the window fits the slot. */
INLINE int copy_window(struct slot *slot, u64 address, u64 size, u64 max_size, u64 max_used)
{
	/* Kept in memory, so that both outcomes of a read look alike to the verifier. */
	u64 used = *(volatile u64 *)&slot->used;

	PIN(size);
	if (size > max_size || used > max_used)
		return 0;

	struct window *window = (void *)&slot->sample + used;

	window->address = address;
	window->size = size;
	if (read_user(window + 1, size, address))
		return 0;
	slot->used = used + sizeof(*window) + size;
	return 1;
}

INLINE void copy_stack(struct slot *slot, u64 start)
{
	u64 limit = settings.stack_limit;
	volatile u64 *end = &slot->sample.copy_end;

	if (copy_window(slot, start, *end - start, limit, MAX_FRAMING))
		return;

	/* A read fails whole, and a large frame has pages that nobody has touched yet. */
	for (u64 pages = limit / PAGE_BYTES + 1; pages && start < *end; pages--) {
		u64 size = PAGE_BYTES - start % PAGE_BYTES;

		if (size > *end - start)
			size = *end - start;
		copy_window(slot, start, size, PAGE_BYTES, limit + MAX_FRAMING);
		start += size;
	}
}

/*
 * A main thread's stack ends at the initial SP, and any other's just under its
 * thread pointer. Coroutines and the like have neither near them: Python learns
 * their tops from its walks.
 */
INLINE void choose_copy_end(struct sample *sample, u64 task, u64 sp, u64 start)
{
	struct stack_page key = {.pid = sample->pid, .page = sp / PAGE_BYTES};
	u64 *learned = map_lookup(MAP_REF(stack_tops), &key);
	u64 thread_pointer = word_at(task + settings.task_thread_pointer);
	u64 end = sample->initial_sp >= sp ? sample->initial_sp : -1;

	if (thread_pointer > sp && thread_pointer < end)
		end = thread_pointer;
	if (learned && *learned < end) {
		end = *learned;
		sample->flags = SAMPLE_CUT | SAMPLE_HINTED;
	}
	if (end - start > settings.stack_limit) {
		end = start + settings.stack_limit;
		sample->flags = SAMPLE_CUT;
	}
	sample->copy_end = end & ~7ULL;
}

INLINE void capture_user(const struct state *state, struct slot *slot, u64 task)
{
	struct sample *sample = &slot->sample;
	struct user_registers saved;

	read_kernel(&saved, sizeof(saved), saved_registers(task, state->registers_distance));
	u64 sp = stack_pointer(&saved);

	if (!sp) /* io_uring's and vhost's workers never run user code */
		return;
	sample->arch = store_registers(sample->registers, &saved);
	sample->initial_sp = word_at(word_at(task + settings.task_mm) + settings.mm_start_stack);

	u64 start = (sp - BYTES_BELOW_SP) & ~7ULL;

	choose_copy_end(sample, task, sp, start);
	copy_stack(slot, start);
}

INLINE void send(struct state *state, struct slot *slot)
{
	u64 size = *(volatile u64 *)&slot->used;
	/* Python reads on a timer; waking it for each sample would cost more than the walk. */
	u64 unread = ring_query(MAP_REF(samples), RING_UNREAD_BYTES);
	u64 wakeup = unread >= settings.wakeup_bytes ? RING_FORCE_WAKEUP : RING_NO_WAKEUP;

	__sync_fetch_and_add(&state->taken, 1);
	if (size > settings.stack_limit + MAX_FRAMING ||
	    ring_output(MAP_REF(samples), &slot->sample, size, wakeup))
		__sync_fetch_and_add(&state->lost, 1);
}

INLINE void capture(void *ctx, struct state *state, struct slot *slot, u32 pid, u64 weight)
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
	sample->arch = sample->flags = 0;

	long kernel_bytes = kernel_stack(ctx, sample + 1, MAX_KERNEL_FRAMES * 8, 0);

	sample->kernel_frames = kernel_bytes > 0 ? (u64)kernel_bytes / 8 : 0;
	slot->used = sizeof(*sample) + sample->kernel_frames * 8;
	if (has_user_stack(task))
		capture_user(state, slot, task);
	send(state, slot);
}
