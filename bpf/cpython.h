/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * CPython's frames are not on the machine's stack, and are gone by the time that Python reads
 * the sample. So they are listed here, in a section that follows the stack's.
 * ebpfprof/runtimes/cpython/remote.py does the same for a thread that is blocked.
 */
#pragma once

#include "cpython_codes.h"

MAP(interpreters);
MAP(thread_states);

/* pthread_self() is the thread pointer, or the start of what glibc and musl keep just below it. */
#define THREAD_DATA_BYTES 4096
#define FRAME_OWNED_BY_C 3

/* A thread that runs no Python is searched for in full only so often. New states come first. */
#define SEARCH_PAUSE_NS 100000000
#define STATES_IN_A_GLANCE 16

/* Returns whether it is the current thread's, and runs Python code. */
INLINE int start_from(struct python_walk *walk, u64 state)
{
	const struct interpreter *python = &walk->interpreter;

	if (walk->thread_pointer - word_of(state + python->thread_id) >= THREAD_DATA_BYTES)
		return 0;
	walk->frame = word_of(state + python->thread_frame);
	if (python->has_cframe) {
		walk->cframe = walk->frame;
		walk->frame = word_of(walk->cframe + python->cframe_frame);
	}
	return walk->frame != 0;
}

STEP(search_thread_states)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct python_walk *walk = &slot->python;
	const struct interpreter *python = &walk->interpreter;

	if (walk->state) {
		if (start_from(walk, walk->state))
			return 0;
		walk->state = word_of(walk->state + python->thread_next);
	} else if (walk->next_interpreter) {
		walk->state = word_of(walk->next_interpreter + python->interpreter_threads);
		walk->next_interpreter = word_of(walk->next_interpreter + python->interpreter_next);
	} else {
		return 0;
	}
	return --walk->steps_left != 0;
}

INLINE void find_top_frame(struct slot *slot, u32 number)
{
	struct python_walk *walk = &slot->python;
	struct known_thread *known = map_lookup(MAP_REF(thread_states), &slot->sample.tid);

	walk->frame = walk->cframe = walk->state = 0;
	if (known && start_from(walk, known->state))
		return;

	int is_glance = known && slot->sample.time < known->next_search;

	walk->steps_left = is_glance ? STATES_IN_A_GLANCE : -1;
	walk->next_interpreter = word_of(walk->interpreter.first_interpreter);
	REPEAT(search_thread_states, number);

	struct known_thread found = {walk->state, walk->frame ? 0 : slot->sample.time + SEARCH_PAUSE_NS};

	if (walk->frame || !is_glance)
		map_update(MAP_REF(thread_states), &slot->sample.tid, &found, 0);
}

STEP(list_python_frame)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct python_walk *walk = &slot->python;
	const struct interpreter *python = &walk->interpreter;
	struct python_frame *frame = slot_end(slot, sizeof(*frame));

	if (!frame || !walk->frame || !walk->steps_left || !read_head(walk, walk->frame, python->frame_bytes))
		return 0;
	frame->address = walk->frame;
	frame->code = head_word(walk, python->frame_code) & ~7ULL; /* 3.14 tags it */
	frame->instruction = head_word(walk, python->frame_instruction);
	walk->frame = head_word(walk, python->frame_previous);
	if (python->frame_owner && (u8)head_word(walk, python->frame_owner) >= FRAME_OWNED_BY_C)
		frame->code = frame->stamp = 0;
	else
		frame->stamp = stamp_of(walk, frame->code);
	slot->used += sizeof(*frame);
	walk->steps_left--;
	return 1;
}

INLINE void capture_python(struct slot *slot, u32 number)
{
	const struct interpreter *python = map_lookup(MAP_REF(interpreters), &slot->sample.pid);
	struct python_walk *walk = &slot->python;
	struct python_frames *frames = slot_end(slot, sizeof(*frames));

	if (!python || !frames)
		return;
	walk->interpreter = *python;
	find_top_frame(slot, number);

	slot->used += sizeof(*frames);
	walk->next_listed = slot->used;
	walk->steps_left = MAX_PYTHON_FRAMES;
	walk->has_news = 0;
	REPEAT(list_python_frame, number);
	walk->end_of_list = slot->used;

	frames->section.tag = SECTION_PYTHON_FRAMES;
	frames->section.size = sizeof(*frames) - sizeof(frames->section) + slot->used - walk->next_listed;
	frames->cframe = walk->cframe;
	frames->first_unlisted = walk->frame;
	if (walk->has_news)
		REPEAT(describe_code, number);
}

/* A child runs its parent's interpreter from its first instant. A pid of 0 has none. */
INLINE void inherit_interpreter(u32 parent, u32 child)
{
	const struct interpreter *python = map_lookup(MAP_REF(interpreters), &parent);

	if (python)
		map_update(MAP_REF(interpreters), &child, python, 0);
	else if (map_lookup(MAP_REF(interpreters), &child))
		map_delete(MAP_REF(interpreters), &child);
}
