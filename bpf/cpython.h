/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Lists a thread's Python frames in a section of its sample. They are not on the machine stack, and
 * are gone by the time that user space reads the sample.
 *
 * A code object can be freed by then too, as each module's is after its import, and another can
 * take its address. So each frame carries a hash of its code object, and the first sample with a
 * new hash carries copies of the objects that name the code.
 *
 * ebpfprof/runtimes/cpython/remote.py does the same for blocked threads.
 */
#pragma once

MAP(interpreters);
MAP(thread_states);
MAP(sent_hashes);

/* pthread_self() is the thread pointer, or the start of what glibc and musl keep just below it. */
#define THREAD_DATA_BYTES 4096
#define FRAME_OWNED_BY_C 3

/* A thread that runs no Python gets a full search only at this interval. New states come first. */
#define SEARCH_PAUSE_NS 100000000
#define QUICK_SEARCH_STATES 16

#define HASH_FACTOR 0x9e3779b97f4a7c15ULL
#define MAX_OBJECT_BYTES (16 << 10) /* user space reads larger ones itself */
#define STRING_IS_ASCII 16
#define HASHED_PATH_WORDS 8
#define PATH_HASH_BITS 20

INLINE u64 read_user_word(u64 address)
{
	u64 value;

	read_user(&value, sizeof(value), address);
	return value;
}

/* Where the next `size` bytes go, if there is room. */
INLINE void *slot_end(struct slot *slot, u64 size)
{
	u64 used = *(volatile u64 *)&slot->used & ~7ULL;

	if (used > LARGEST_RECORD - size)
		return 0;
	PIN(used);
	return (void *)&slot->sample + used;
}

/* One read for all of an object's fields. */
INLINE int read_head(struct python_walk *walk, u64 address, u8 size)
{
	return !read_user(walk->head, size, address);
}

/* A narrower field is in the low bits. */
INLINE u64 head_word(const struct python_walk *walk, u16 offset)
{
	return walk->head[offset / 8 % 32] >> offset % 8 * 8;
}

INLINE u64 *sent_hash_entry(u64 hash)
{
	u32 index = hash % SENT_HASHES;

	return map_lookup(MAP_REF(sent_hashes), &index);
}

struct string_layout {
	u64 length;
	u64 text_offset, text_bytes;
};

/* Without a branch: the verifier would follow both, for each string of each frame. */
INLINE struct string_layout read_string_layout(const struct interpreter *python, u64 address)
{
	struct { u64 length, hash, state; } fields;

	read_user(&fields, sizeof(fields), address + python->string_length);

	u64 state = fields.state >> python->string_kind_bit % 64;
	u64 is_not_ascii = ~state / STRING_IS_ASCII % 2;

	PIN(is_not_ascii);
	return (struct string_layout){
		.length = fields.length,
		.text_offset = python->string_bytes + is_not_ascii * python->non_ascii_bytes,
		.text_bytes = fields.length * (state & 7),
	};
}

/* Paths differ at their ends. This overwrites `head`, and has no branch either. */
INLINE u64 hash_end_of_path(struct python_walk *walk, u64 text, u64 size)
{
	u64 surplus = size - 8 * HASHED_PATH_WORDS, is_long = ~surplus >> 63, hash = 0;

	PIN(is_long);
	surplus *= is_long;
	size -= surplus;
	PIN(size);
#pragma unroll
	for (u32 n = 0; n < HASHED_PATH_WORDS; n++)
		walk->head[n] = 0;
	read_user(walk->head, size % sizeof(walk->head), text + surplus);
#pragma unroll
	for (u32 n = 0; n < HASHED_PATH_WORDS; n++)
		hash = ((hash ^ hash >> 32) + walk->head[n]) * HASH_FACTOR;
	return hash >> (64 - PATH_HASH_BITS);
}

/*
 * A hash of 60 bits. Names are interned, so their own hash is set. The path's text goes only into
 * the low bits, since raw captures hold the reads from which user space checks the others.
 */
INLINE u64 hash_code_object(struct python_walk *walk, u64 code)
{
	const struct interpreter *python = &walk->interpreter;

	read_head(walk, code, python->code_bytes);

	u64 file = head_word(walk, python->code_file);
	struct string_layout path = read_string_layout(python, file);
	u64 hash = (python->salt + code) * HASH_FACTOR;

	hash = (hash + file) * HASH_FACTOR;
	hash = (hash + read_user_word(file + python->string_bytes + path.length - 8)) * HASH_FACTOR;
	hash = (hash + read_user_word(head_word(walk, python->code_name) + python->string_hash)) * HASH_FACTOR;
	hash = (hash + head_word(walk, python->code_full_name)) * HASH_FACTOR;
	hash = (hash + head_word(walk, python->code_lines)) * HASH_FACTOR;
	hash = (hash + (u32)head_word(walk, python->code_first_line)) * HASH_FACTOR >> 4;
	hash ^= hash_end_of_path(walk, file + path.text_offset, path.text_bytes);

	u64 *sent = sent_hash_entry(hash);

	walk->has_new_code |= sent ? *sent ^ hash : 0;
	return hash;
}

INLINE void copy_object(struct slot *slot, u64 address, u64 size)
{
	u64 room = sizeof(struct section) + MAX_OBJECT_BYTES;

	/* In a raw capture, a low address is a tag. */
	if (address >= PAGE_BYTES)
		copy_section(slot, SECTION_MEMORY, address, (size + 7) & ~7ULL, MAX_OBJECT_BYTES,
			     LARGEST_RECORD - room);
}

INLINE void copy_string(struct slot *slot, const struct interpreter *python, u64 address)
{
	struct string_layout string = read_string_layout(python, address);

	copy_object(slot, address, string.text_offset + string.text_bytes);
}

STEP(copy_code_object)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct python_walk *walk = &slot->python;
	const struct interpreter *python = &walk->interpreter;
	u64 position = *(volatile u64 *)&walk->next_listed & ~7ULL;

	if (position >= walk->end_of_list || position > LARGEST_RECORD - sizeof(struct python_frame))
		return 0;
	if (slot->used > LARGEST_RECORD - 2 * MAX_OBJECT_BYTES) /* the next sample copies the rest */
		return 0;
	PIN(position);

	const struct python_frame *frame = (void *)&slot->sample + position;
	u64 *sent = sent_hash_entry(frame->hash);

	walk->next_listed += sizeof(*frame);
	if (!frame->code || !sent || *sent == frame->hash)
		return 1;
	*sent = frame->hash;
	read_head(walk, frame->code, python->code_bytes);

	u64 name = head_word(walk, python->code_full_name);
	u64 file = head_word(walk, python->code_file);
	u64 lines = head_word(walk, python->code_lines);

	copy_object(slot, frame->code, python->code_bytes);
	copy_string(slot, python, name);
	copy_string(slot, python, file);
	copy_object(slot, lines, python->bytes_bytes + read_user_word(lines + python->bytes_length));
	return 1;
}

/* Returns whether the state is the current thread's and has a Python frame. */
INLINE int try_thread_state(struct python_walk *walk, u64 state)
{
	const struct interpreter *python = &walk->interpreter;

	if (walk->thread_pointer - read_user_word(state + python->thread_id) >= THREAD_DATA_BYTES)
		return 0;
	walk->frame = read_user_word(state + python->thread_frame);
	if (python->has_cframe) {
		walk->cframe = walk->frame;
		walk->frame = read_user_word(walk->cframe + python->cframe_frame);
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
		if (try_thread_state(walk, walk->state))
			return 0;
		walk->state = read_user_word(walk->state + python->thread_next);
	} else if (walk->next_interpreter) {
		walk->state = read_user_word(walk->next_interpreter + python->interpreter_threads);
		walk->next_interpreter = read_user_word(walk->next_interpreter + python->interpreter_next);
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
	if (known && try_thread_state(walk, known->state))
		return;

	int is_quick = known && slot->sample.time < known->next_search;

	walk->steps_left = is_quick ? QUICK_SEARCH_STATES : -1;
	walk->next_interpreter = read_user_word(walk->interpreter.first_interpreter);
	REPEAT(search_thread_states, number);

	struct known_thread found = {walk->state, walk->frame ? 0 : slot->sample.time + SEARCH_PAUSE_NS};

	if (walk->frame || !is_quick)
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
		frame->code = frame->hash = 0;
	else
		frame->hash = hash_code_object(walk, frame->code);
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
	walk->has_new_code = 0;
	REPEAT(list_python_frame, number);
	walk->end_of_list = slot->used;

	frames->section.tag = SECTION_PYTHON_FRAMES;
	frames->section.size = sizeof(*frames) - sizeof(frames->section) + slot->used - walk->next_listed;
	frames->cframe = walk->cframe;
	frames->first_unlisted = walk->frame;
	if (walk->has_new_code)
		REPEAT(copy_code_object, number);
}

/* A child runs its parent's interpreter from its first instruction. A parent of 0 removes it. */
INLINE void inherit_interpreter(u32 parent, u32 child)
{
	const struct interpreter *python = map_lookup(MAP_REF(interpreters), &parent);

	if (python)
		map_update(MAP_REF(interpreters), &child, python, 0);
	else if (map_lookup(MAP_REF(interpreters), &child))
		map_delete(MAP_REF(interpreters), &child);
}
