/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Copies the current task's user registers, and as much of its stack as is in use. */
#pragma once

MAP(stack_tops);
MAP(large_frames);

/* x86_64's red zone. On any CPU, an epilogue's unwind rules find popped registers there. */
#define BYTES_BELOW_SP 128

#include "beam_stack.h"
#include "go.h"

/* If the first of two stacks has unreadable pages, at most this many are copied. */
#define MAX_FIRST_PAGES 32
#define SYSTEM_STACK_PAGES 4

/* Read from memory, a value looks the same to the verifier whichever path has led here. */
#define FRESH(value) (*(volatile u64 *)&(value))

/* All of a record but the stack bytes themselves. */
#define MAX_FRAMING                                                                      \
	(sizeof(struct sample) + MAX_KERNEL_FRAMES * 8 +                                 \
	 MAX_HIDDEN_RETURNS * sizeof(struct hidden_return) +                             \
	 sizeof(struct goroutine) +                                                      \
	 (MAX_STACK_LIMIT / PAGE_BYTES + MAX_FIRST_PAGES + SYSTEM_STACK_PAGES + 4) *     \
		 sizeof(struct section))

_Static_assert(sizeof(struct slot) + MAX_FRAMING + PAGE_BYTES + LIST_BYTES <= SLOT_OVERHEAD, "slot too small");

/* The two bounds always hold. They prove to the verifier that the section fits the slot. */
INLINE int copy_section(struct slot *slot, u32 tag, u64 address, u64 size, u64 max_size, u64 max_used)
{
	/*
	 * Kept in memory, so that both outcomes of a read look alike to the verifier,
	 * which on riscv64 also wants proof of its alignment.
	 */
	u64 used = FRESH(slot->used) & ~7ULL;

	PIN(size);
	if (size > max_size || used > max_used)
		return 0;

	struct section *section = (void *)&slot->sample + used;

	section->tag = tag;
	section->address = address;
	section->size = size;
	if (read_user(section + 1, size, address))
		return 0;
	/* Kept across the call, they could be spilled before their test, which 5.10 then forgets. */
	slot->used = FRESH(slot->used) + sizeof(*section) + *(volatile u32 *)&section->size;
	return 1;
}

GLOBAL(copy_next_page)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	u64 start = FRESH(slot->next_page), end = FRESH(slot->sample.copy_end);
	u64 size = PAGE_BYTES - start % PAGE_BYTES;

	if (start >= end)
		return 0;
	if (size > end - start)
		size = end - start;
	slot->next_page = start + size;
	copy_section(slot, SECTION_STACK, start, size, PAGE_BYTES, settings.stack_limit + MAX_FRAMING);
	return 1;
}

/* Copies up to copy_end. One untouched page fails a whole read, so it then goes page by page. */
INLINE void copy_stack(struct slot *slot, u32 number, u64 start, u64 max_pages)
{
	u64 size = FRESH(slot->sample.copy_end) - start;

	if (copy_section(slot, SECTION_STACK, start, size, settings.stack_limit, MAX_FRAMING))
		return;
	slot->next_page = start;
#pragma nounroll
	while (max_pages && copy_next_page(number))
		max_pages--;
}

/*
 * A main thread's stack ends at the initial SP, and any other's just under its
 * own data. Other stacks, such as those of coroutines, are near neither. Python
 * learns their tops from its walks.
 */
INLINE void choose_copy_end(struct sample *sample, const struct user_registers *saved,
			    u64 thread_top, u64 start)
{
	u64 sp = stack_pointer(saved);
	struct stack_page key = {.pid = sample->pid, .page = sp / PAGE_BYTES};
	u64 *learned = map_lookup(MAP_REF(stack_tops), &key);
	u64 end = sample->initial_sp >= sp ? sample->initial_sp : (kernel_word)-1;

	if (thread_top > sp && thread_top < end)
		end = thread_top;
	if (end - start > settings.stack_limit)
		end = goroutine_stack_top(saved, sp) ?: end;
	if (end - start > settings.stack_limit && is_on_erlang_stack(sample, sp)) {
		end = sp;
		sample->flags = SAMPLE_CUT;
	}
	if (learned && *learned < end) {
		end = *learned;
		sample->flags = SAMPLE_CUT | SAMPLE_HINTED;
	}
	sample->copy_end = end & ~7ULL;
}

/*
 * Copies the stack as two, below and above a large frame that Python has found in this thread.
 * That frame may be gone and have left its return addresses, so a stack that fits is copied whole.
 */
INLINE void skip_large_frame(struct sample *sample, struct second_stack *second, u64 start)
{
	u64 end = FRESH(sample->copy_end);

	if (end - start <= settings.stack_limit || FRESH(second->high))
		return;

	struct large_frame *frame = map_lookup(MAP_REF(large_frames), &sample->pid);
	u32 inner = 0, own = 0;

	if (!frame || frame->top > end)
		return;

	u64 bottom = frame->top - frame->inner_depth;

	if (bottom - start > (MAX_FIRST_PAGES - 2) * PAGE_BYTES)
		return;
	read_user(&inner, sizeof(inner), bottom);
	read_user(&own, sizeof(own), frame->top - frame->own_depth);
	if (inner == frame->inner_return)
		frame->own_return = own;
	if (!own || own != frame->own_return)
		return;
	second->low = frame->top - FRAME_MARGIN;
	second->high = end;
	second->is_sp_known = 1;
	second->flags = sample->flags;
	sample->copy_end = (bottom + 2 * FRAME_MARGIN) & ~7ULL;
}

/* Another tool's uretprobes keep the true return addresses in a list. */
INLINE void copy_hidden_returns(struct slot *slot, u64 task)
{
	u64 uprobes = settings.task_uprobes ? word_at(task + settings.task_uprobes) : 0;
	u64 pending = uprobes ? word_at(uprobes + settings.uprobes_returns) : 0;
	/* The mask changes nothing. Unlike a test, it holds for the verifier through any spill. */
	u64 used = FRESH(slot->used) & (PAGE_BYTES - 8);

	if (!pending)
		return;

	struct section *section = (void *)&slot->sample + used;
	struct hidden_return *hidden = (void *)(section + 1);
	volatile u32 *size = &section->size;

	section->tag = SECTION_HIDDEN_RETURNS;
#pragma nounroll
	for (u32 n = 0; n < MAX_HIDDEN_RETURNS && pending; n++) {
		hidden[n].sp = word_at(pending + settings.return_sp);
		hidden[n].address = word_at(pending + settings.return_address);
		*size = (n + 1) * sizeof(*hidden);
		pending = word_at(pending + settings.return_next);
	}
	slot->used = used + sizeof(*section) + *size;
}

/* Copies the stack that SP is on, up to copy_end, then sets copy_end for the other and returns its start. */
INLINE u64 copy_first_stack(struct slot *slot, u32 number, u64 start, const struct second_stack *second)
{
	struct sample *sample = &slot->sample;
	volatile u64 *used = &slot->used;
	u64 limit = settings.stack_limit, before = *used;

	copy_stack(slot, number, start, MAX_FIRST_PAGES);
	/* Pages that the thread has never reached are unreadable, and take no room. */
#pragma unroll
	for (u64 n = SYSTEM_STACK_PAGES; n; n--)
		if (second->system_top && *used - before + PAGE_BYTES <= limit)
			copy_section(slot, SECTION_STACK, (second->system_top + PAGE_BYTES - 1 & -PAGE_BYTES) - n * PAGE_BYTES,
				    PAGE_BYTES, PAGE_BYTES, limit + MAX_FRAMING);

	u64 room = *used - before < limit ? limit - (*used - before) : 0;
	u64 low = second->low & ~7ULL, high = second->high & ~7ULL;

	sample->flags = second->flags;
	if (high - low > room && second->is_sp_known) {
		high = low + room;
		sample->flags = SAMPLE_CUT;
	} else if (high - low > room) {
		low = high - room;
	}
	sample->copy_end = high;
	return low;
}

/* As a function of its own, it leaves more of BPF's 512 bytes of stack for the runtimes. */
GLOBAL(capture_user)
{
	const struct state *state = get_state();
	struct slot *slot = slot_at(number);
	u64 task = current_task();

	if (!state || !slot)
		return 0;

	struct sample *sample = &slot->sample;
	struct plan *plan = (void *)slot->plan;
	struct user_registers *saved = &plan->saved;

	read_kernel(saved, sizeof(*saved), word_at(task + settings.task_stack) + state->registers_distance);
	u64 sp = stack_pointer(saved);

	if (!sp) /* io_uring's and vhost's workers never run user code */
		return 0;
	sample->arch = store_registers(sample->registers, saved);
	sample->initial_sp = word_at(word_at(task + settings.task_mm) + settings.mm_start_stack);

	copy_hidden_returns(slot, task);

	struct second_stack *second = &plan->second;
	u64 thread_top = thread_data(task, saved);
	slot->walk.thread_pointer = thread_top;
	u64 alternate_top = alternate_stack_top(task, sp);
	u64 start = (sp - BYTES_BELOW_SP) & ~7ULL;

	/* A handler's callers lie on the thread's own stack, and only its signal frame gives the depth. */
	*second = (struct second_stack){0};
	sample->copy_end = alternate_top & ~7ULL;
	if (alternate_top)
		second->high = sample->tid == sample->pid ? sample->initial_sp : thread_top;
	plan_go_stacks(slot, saved, thread_top);
	if (!FRESH(sample->copy_end))
		choose_copy_end(sample, saved, thread_top, start);
	skip_large_frame(sample, second, start);
	if (FRESH(sample->copy_end) - start > settings.stack_limit) {
		sample->copy_end = (start + settings.stack_limit) & ~7ULL;
		sample->flags = SAMPLE_CUT;
	} else if (FRESH(second->high)) {
		start = copy_first_stack(slot, number, start, second);
	}
	copy_stack(slot, number, start, settings.stack_limit / PAGE_BYTES + 1);
	return 0;
}
