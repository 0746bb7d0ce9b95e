/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Lists CPython's frames. ebpfprof/runtimes/cpython/remote.py does the same for blocked threads.
 *
 * The details are the address of the thread's cframe, and that of its GIL, plus 1 if it holds it.
 */
#pragma once

/* The fields are offsets, and the sizes of objects' fixed parts. */
struct python_layout {
	u64 runtime; /* the link address of _PyRuntime */
	u32 first_interpreter, interpreter_next, interpreter_threads;
	u32 gil; /* of the GIL in _PyRuntime, or of the pointer to it in an interpreter */
	u32 has_own_gil, gil_holder, gil_locked;
	u32 thread_next, thread_interpreter, thread_id, thread_frame;
	u32 thread_base_frame; /* if such a frame ends the chain */
	u32 has_cframe, cframe_frame;
	u32 frame_bytes, frame_previous, frame_code, frame_instruction, frame_owner;
	u32 code_bytes, code_name, code_full_name, code_file, code_lines, code_first_line;
	u32 string_bytes, string_length, string_hash;
	u32 string_kind_bit; /* of the word after the hash */
	u32 non_ascii_bytes; /* further fields before the text */
	u32 bytes_bytes, bytes_length;
};

struct python_walk {
	u64 has_started, is_searching, is_quick, searches_left;
	u64 next_interpreter, state, frame, base_frame;
};

/* pthread_self() is the thread pointer, or the start of what glibc and musl keep just below it. */
#define THREAD_DATA_BYTES 4096
#define FRAME_OWNED_BY_C 3

#define QUICK_SEARCH_STATES 16 /* between full searches; new states come first */
#define MAX_SEARCHED_STATES 4096

#define STRING_IS_ASCII 16
#define PATH_HASH_BITS 20

struct string_layout {
	u64 length;
	u64 text_offset, text_bytes;
};

INLINE const struct python_layout *python_layout(const struct walk *walk)
{
	return (const void *)walk->file.layout;
}

INLINE u64 head_pointer(const struct walk *walk, u16 offset)
{
	return as_pointer(walk, head_word(walk, offset));
}

/* Without a branch: the verifier would follow both, for each string of each frame. */
INLINE struct string_layout read_string_layout(const struct walk *walk, u64 address)
{
	const struct python_layout *python = python_layout(walk);
	u64 fields[3];

	read_user(fields, sizeof(fields), address + python->string_length);

	u64 is_wide = walk->word_bytes / 8 % 2, length = as_pointer(walk, fields[0]);

	PIN(is_wide);

	u64 state = (fields[1] + is_wide * (fields[2] - fields[1])) >> python->string_kind_bit % 64;
	u64 is_not_ascii = ~state / STRING_IS_ASCII % 2;

	PIN(is_not_ascii);
	return (struct string_layout){
		.length = length,
		.text_offset = python->string_bytes + is_not_ascii * python->non_ascii_bytes,
		.text_bytes = length * (state & 7),
	};
}

/*
 * Names are interned, so their own hash is set. The path's text goes only into the low bits, since
 * raw captures hold the reads from which user space checks the others.
 */
INLINE u64 hash_code_object(struct walk *walk, u64 code)
{
	const struct python_layout *python = python_layout(walk);

	read_head(walk, code, python->code_bytes);

	u64 file = head_pointer(walk, python->code_file);
	struct string_layout path = read_string_layout(walk, file);
	u64 hash = mix(mix(walk->salt, code), file);

	hash = mix(hash, read_user_word(file + python->string_bytes + path.length - 8));
	hash = mix(hash, read_pointer(walk, head_pointer(walk, python->code_name) + python->string_hash));
	hash = mix(hash, head_pointer(walk, python->code_full_name));
	hash = mix(hash, head_pointer(walk, python->code_lines));
	hash = mix(hash, (u32)head_word(walk, python->code_first_line)) >> 4;
	return hash ^ hash_end_of_text(walk, file + path.text_offset, path.text_bytes) >> (64 - PATH_HASH_BITS);
}

INLINE void copy_python_string(struct slot *slot, struct walk *walk, u64 address)
{
	struct string_layout string = read_string_layout(walk, address);

	copy_object(slot, address, string.text_offset + string.text_bytes);
}

INLINE void cpython_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
	const struct python_layout *python = python_layout(walk);

	read_head(walk, frame->code, python->code_bytes);
	copy_object(slot, frame->code, python->code_bytes);
	copy_python_string(slot, walk, head_pointer(walk, python->code_full_name));
	copy_python_string(slot, walk, head_pointer(walk, python->code_file));

	u64 lines = head_pointer(walk, python->code_lines);

	copy_object(slot, lines, python->bytes_bytes + read_pointer(walk, lines + python->bytes_length));
}

/* Returns whether own->state is the current thread's and has a Python frame. */
INLINE int try_thread_state(struct walk *walk, struct python_walk *own)
{
	const struct python_layout *python = python_layout(walk);

	if (walk->thread_pointer - read_pointer(walk, own->state + python->thread_id) >= THREAD_DATA_BYTES)
		return 0;
	own->frame = read_pointer(walk, own->state + python->thread_frame);
	if (python->has_cframe) {
		walk->details[0] = own->frame;
		own->frame = read_pointer(walk, own->frame + python->cframe_frame);
	}
	if (python->thread_base_frame)
		own->base_frame = read_pointer(walk, own->state + python->thread_base_frame);
	if (own->frame == own->base_frame)
		own->frame = 0;
	return own->frame != 0;
}

INLINE void note_gil(struct walk *walk, u64 state)
{
	const struct python_layout *python = python_layout(walk);
	u64 gil = walk->bias + python->runtime + python->gil;

	if (python->has_own_gil)
		gil = read_pointer(walk, read_pointer(walk, state + python->thread_interpreter) + python->gil);
	read_head(walk, gil, python->gil_locked + 4);
	walk->details[1] = gil + (head_pointer(walk, python->gil_holder) == state &&
				  (u32)head_word(walk, python->gil_locked) == 1);
}

/* Tries one thread state: first the one that this thread had last, and then each in turn. */
INLINE enum step find_thread_state(struct slot *slot, struct walk *walk, struct python_walk *own)
{
	const struct python_layout *python = python_layout(walk);
	u64 now = slot->sample.time;
	u32 key = thread_key(slot, walk);

	if (!own->is_searching) {
		const struct known_thread *known = map_lookup(MAP_REF(thread_states), &key);

		own->state = known ? known->state : 0;
		own->is_quick = known && now < known->next_search;
	}
	own->has_started = try_thread_state(walk, own);
	if (FRESH(own->has_started)) {
		note_gil(walk, own->state);
	} else if (!own->is_searching) {
		own->is_searching = 1;
		own->searches_left = own->is_quick ? QUICK_SEARCH_STATES : MAX_SEARCHED_STATES;
		own->next_interpreter = read_pointer(walk, walk->bias + python->runtime + python->first_interpreter);
		own->state = 0;
		return STEP_AGAIN;
	} else if (own->searches_left-- && own->state | own->next_interpreter) {
		if (own->state) {
			own->state = read_pointer(walk, own->state + python->thread_next);
		} else {
			own->state = read_pointer(walk, own->next_interpreter + python->interpreter_threads);
			own->next_interpreter = read_pointer(walk, own->next_interpreter + python->interpreter_next);
		}
		return STEP_AGAIN;
	}

	struct known_thread found = {own->state, own->frame ? 0 : now + SEARCH_PAUSE_NS};

	if (own->is_searching && (own->frame || !own->is_quick))
		map_update(MAP_REF(thread_states), &key, &found, 0);
	return own->frame ? STEP_AGAIN : STEP_DONE;
}

INLINE enum step cpython_step(struct slot *slot, struct walk *walk)
{
	const struct python_layout *python = python_layout(walk);
	struct python_walk *own = (void *)walk->own;
	u64 frame = own->frame;

	if (!own->has_started)
		return find_thread_state(slot, walk, own);
	if (!frame || frame == own->base_frame)
		return STEP_DONE;
	if (!read_head(walk, frame, python->frame_bytes))
		return STEP_FAILED;
	own->frame = head_pointer(walk, python->frame_previous);
	if (python->frame_owner && (u8)head_word(walk, python->frame_owner) >= FRAME_OWNED_BY_C)
		return list_entry_frame(walk, frame);

	u64 code = head_pointer(walk, python->frame_code) & ~3ULL; /* 3.14 tags it */
	u64 instruction = head_pointer(walk, python->frame_instruction);

	return list_frame(walk, frame, code, instruction, hash_code_object(walk, code));
}
