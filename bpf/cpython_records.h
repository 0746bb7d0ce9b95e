/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The structures that cpython.h shares with ebpfprof/runtimes/cpython, and its own state. */
#pragma once

#define MAX_PYTHON_FRAMES 1280 /* the usual recursion limit, and some entry frames */
#define PYTHON_BYTES (96 << 10) /* of a record, for the frames and the objects that name them */
#define SENT_HASHES 32768

/* The interpreter of one process. The u16 fields are offsets, and the sizes of objects' fixed parts. */
struct interpreter {
	u64 first_interpreter; /* the address of the pointer to it */
	u64 salt; /* keeps unrelated processes' hashes apart */
	u16 interpreter_next, interpreter_threads;
	u16 thread_next, thread_id, thread_frame;
	u16 has_cframe, cframe_frame;
	u16 frame_bytes, frame_previous, frame_code, frame_instruction, frame_owner;
	u16 code_bytes, code_name, code_full_name, code_file, code_lines, code_first_line;
	u16 string_bytes, string_length, string_hash;
	u16 bytes_bytes, bytes_length;
	u8 string_kind_bit; /* of the word after the hash */
	u8 non_ascii_bytes; /* further fields before the text */
};

/* Frames follow, innermost first. */
struct python_frames {
	struct section section;
	u64 cframe;
	u64 first_unlisted; /* 0 if the list is complete */
};

struct python_frame {
	u64 address;
	u64 code; /* 0 for an entry frame, which is on the machine stack */
	u64 instruction;
	u64 hash;
};

struct known_thread {
	u64 state;
	u64 next_search;
};

/* Kept in memory, so that all iterations of a loop look alike to the verifier. */
struct python_walk {
	struct interpreter interpreter;
	u64 thread_pointer;
	u64 next_interpreter, state, cframe, frame;
	u64 steps_left;
	u64 next_listed, end_of_list; /* positions in the record */
	u64 has_new_code;
	u64 head[32];
};
