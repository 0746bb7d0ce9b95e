/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The structures that BPF shares with ebpfprof/runtimes/listing, and the state of a walk. */
#pragma once

#define MAX_LISTED_FRAMES 1280 /* Python's usual recursion limit, and some entry frames */
#define LIST_BYTES (96 << 10) /* of a record, for the frames and the objects that name them */
#define SENT_HASHES 32768
#define LAYOUT_BYTES 240
#define FILE_HEAD_BYTES 1024 /* has an ELF file's headers and its build id */

/* Each runtime has a tag for its section, from this one on. */
#define FIRST_LIST_TAG SECTION_CPYTHON_FRAMES
#define LIST_TAGS 8

/* The value of runtime_files, whose key is a hash of the file's head. */
struct runtime_file {
	u64 tag;
	u64 head_address; /* a link address */
	u64 salt;
	u64 layout[LAYOUT_BYTES / 8]; /* the runtime's header defines it */
};

/* The value of runtimes, whose key is a pid. */
struct process_runtimes {
	u64 initial_sp; /* identifies the run of a program; 0 matches any */
	u64 salt; /* keeps unrelated processes' hashes apart */
	u64 file_count; /* of runtime_files, when the search began */
	u64 next_object; /* the address of the pointer to the first link_map that has not been seen */
	u64 retries;
	u64 present; /* a bit for each entry below */
	struct mapped_runtime {
		u64 file;
		u64 bias;
	} mapped[LIST_TAGS];
};

#define LIST_COMPLETE 0
#define LIST_TOO_DEEP 1
#define LIST_UNREADABLE 2

/* Frames follow, innermost first. */
struct frame_list {
	struct section section;
	u64 salt;
	u64 ending;
	u64 details[2]; /* the runtime defines them */
};

/*
 * A code of 0 marks an entry frame: native code has called the frames before it. Its address then
 * lies within the evaluator's native frame, or is 0. All else is for the runtime to define.
 */
struct listed_frame {
	u64 address;
	u64 code;
	u64 position; /* with the hash, it decides the line */
	u64 hash; /* 60 bits that differ whenever the code's name or lines do */
};

struct known_thread {
	u64 state;
	u64 next_search;
};

/* Kept in memory, so that all iterations of a loop look alike to the verifier. */
struct walk {
	/* For a runtime's header to read. */
	struct runtime_file file;
	u64 bias; /* add it to a link address */
	u64 salt;
	u64 thread_pointer;
	u64 word_bytes; /* 4 or 8 */
	/* For it to write. All but `head` are 0 before its first step. */
	u64 own[24];
	u64 details[2];
	u64 head[FILE_HEAD_BYTES / 8];
	/* For the loops. */
	struct listed_frame frame;
	u64 ending, frames_left;
	u64 next_listed, end_of_list; /* positions in the record */
	u64 has_new_code;
	struct process_runtimes process;
	struct file_search {
		u64 table, cursor, segments, bias, has_missed;
	} search;
};
