/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Copies the stack of the Erlang process that a scheduler runs. User space finds the return
 * addresses in it. ebpfprof/runtimes/beam/processes.py does the same for blocked threads.
 *
 * The details are the address of the process, and the stack pointer that it has last saved. The
 * list has an entry frame with the bounds of its heap, and then a frame for each piece to copy. If
 * the bounds are not known, they start at that stack pointer.
 */
#pragma once

struct beam_layout {
	u64 first_key, keys; /* the values of pthread keys, from the thread pointer */
	u32 process_register, stack_register; /* of generated code */
	u32 sp_register;
	u32 scheduler_thread, scheduler_process;
	u32 process_saved_sp;
	u32 first_bounds, last_bounds; /* where a process may have the start and the end of its heap */
};

struct beam_walk {
	u64 state, keys_tried, process, offset;
	u64 next, end;
};

enum beam_state { BEAM_START, BEAM_NEXT_KEY, BEAM_NEXT_BOUNDS, BEAM_NEXT_PIECE };

#define BEAM_KEY_BYTES 16
#define BEAM_PID_TAG 3
/* Most calls of C save the stack pointer only in a register, so it may lie under the saved one. */
#define BEAM_BYTES_UNDER_SAVED_SP (8 << 10)
#define BEAM_MOVED_STACK_BYTES (32 << 10)

INLINE const struct beam_layout *beam_layout(const struct walk *walk)
{
	return (const void *)walk->file.layout;
}

INLINE u64 beam_register(const struct slot *slot, u32 number)
{
	return slot->sample.registers[number % 32];
}

INLINE enum step beam_try_process(struct walk *walk, struct beam_walk *own, u64 process)
{
	own->process = process;
	own->offset = beam_layout(walk)->first_bounds;
	if (read_head(walk, process, 248) && walk->head[0] % 16 == BEAM_PID_TAG)
		own->state = BEAM_NEXT_BOUNDS;
	return STEP_AGAIN;
}

/* A scheduler's data is the value of a pthread key, and has the thread's id. */
INLINE enum step beam_next_key(struct walk *walk, struct beam_walk *own)
{
	const struct beam_layout *beam = beam_layout(walk);

	if (own->keys_tried >= beam->keys)
		return STEP_DONE;

	u64 data = read_user_word(walk->thread_pointer + beam->first_key + own->keys_tried++ * BEAM_KEY_BYTES);

	if (data < 1 << 16 || walk->thread_pointer - read_user_word(data + beam->scheduler_thread) >= PAGE_BYTES)
		return STEP_AGAIN;

	u64 process = read_user_word(data + beam->scheduler_process);

	return process ? beam_try_process(walk, own, process) : STEP_AGAIN;
}

/* The heap grows up towards the stack, and its top is saved just before the stack pointer. */
INLINE enum step beam_next_bounds(struct slot *slot, struct walk *walk, struct beam_walk *own)
{
	const struct beam_layout *beam = beam_layout(walk);
	u64 top = head_word(walk, beam->process_saved_sp - 8), saved_sp = head_word(walk, beam->process_saved_sp);
	u64 start = head_word(walk, own->offset), end = head_word(walk, own->offset + 8);

	own->offset += 8;
	if (start - 1 >= top || top > saved_sp || saved_sp > end || (end - start) >> 40 || (start | end) % 8) {
		if (own->offset <= beam->last_bounds)
			return STEP_AGAIN;
		/* A garbage collection has moved the stack, and has yet to update the other fields. */
		start = top = saved_sp;
		end = saved_sp + BEAM_MOVED_STACK_BYTES;
	}

	u64 sp = beam_register(slot, beam->sp_register), kept = beam_register(slot, beam->stack_register);
	u64 low = saved_sp - BEAM_BYTES_UNDER_SAVED_SP;

	if (sp - start <= end - start)
		low = sp;
	else if (!own->keys_tried) { /* C code may have any process in that register */
		own->state = BEAM_NEXT_KEY;
		return STEP_AGAIN;
	} else if (low - kept < 8 * BEAM_BYTES_UNDER_SAVED_SP)
		low = kept;
	own->next = (low > top ? low : top) & ~7ULL;
	own->end = end - own->next > settings.stack_limit ? own->next + settings.stack_limit : end;
	own->state = BEAM_NEXT_PIECE;
	walk->details[0] = own->process;
	walk->details[1] = saved_sp;
	return list_frame(walk, start, 0, end, 0);
}

/* Each piece has a new hash, so that it is copied. They all use one entry of sent_hashes. */
INLINE enum step beam_next_piece(struct slot *slot, struct walk *walk, struct beam_walk *own)
{
	/* One page that is untouched would fail a longer read. */
	u64 start = own->next, size = PAGE_BYTES - start % PAGE_BYTES;

	if (start >= own->end)
		return STEP_DONE;
	if (size > own->end - start)
		size = own->end - start;
	own->next += size;
	return list_frame(walk, start, 1, size, mix(slot->sample.time, start) >> 20 << 16);
}

INLINE enum step beam_step(struct slot *slot, struct walk *walk)
{
	struct beam_walk *own = (void *)walk->own;

	if (own->state == BEAM_NEXT_PIECE)
		return beam_next_piece(slot, walk, own);
	if (own->state == BEAM_NEXT_BOUNDS)
		return beam_next_bounds(slot, walk, own);
	if (own->state == BEAM_NEXT_KEY)
		return beam_next_key(walk, own);
	own->state = BEAM_NEXT_KEY;
	return beam_try_process(walk, own, beam_register(slot, beam_layout(walk)->process_register));
}

INLINE void beam_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
	copy_object(slot, frame->address, frame->position);
}
