/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What a runtime's header uses to list its frames. runtimes.h calls that header. */
#pragma once

/* A struct known_thread by thread_key(), for a runtime that has to search for a thread's state. */
MAP(thread_states);

#define SEARCH_PAUSE_NS 100000000 /* after a search that has failed */
#define HASHED_TEXT_WORDS 8
#define HASH_FACTOR 0x9e3779b97f4a7c15ULL
#define MAX_OBJECT_BYTES (16 << 10)

/* What a step returns, besides the result of list_frame. */
enum step {
	STEP_DONE,
	STEP_FAILED, /* frames are missing */
	STEP_AGAIN,
	STEP_LISTED,
};

/* 0 if it cannot be read. */
INLINE u64 read_user_word(u64 address)
{
	u64 value;

	read_user(&value, sizeof(value), address);
	return value;
}

/* For a process that may have 32 bits. It has no branch, which the verifier would follow. */
INLINE u64 as_pointer(const struct walk *walk, u64 word)
{
	return word & ~0ULL >> (64 - 8 * walk->word_bytes) % 64;
}

INLINE u64 read_pointer(const struct walk *walk, u64 address)
{
	u64 value = 0, size = 4 + (walk->word_bytes / 2 & 4);

	PIN(size);
	read_user(&value, size, address);
	return value;
}

/* One read for all of an object's fields. Returns whether it has worked. */
INLINE int read_head(struct walk *walk, u64 address, u8 size)
{
	return !read_user(walk->head, size, address);
}

/* A narrower field is in the low bits. */
INLINE u64 head_word(const struct walk *walk, u16 offset)
{
	return walk->head[offset / 8 % 32] >> offset % 8 * 8;
}

/* A hash starts as walk->salt, and ends shifted right by 4. */
INLINE u64 mix(u64 hash, u64 value)
{
	return (hash + value) * HASH_FACTOR;
}

/* Paths differ at their ends. This overwrites `head`, and has no branch. */
INLINE u64 hash_end_of_text(struct walk *walk, u64 text, u64 size)
{
	u64 surplus = size - 8 * HASHED_TEXT_WORDS, is_long = ~surplus >> 63, hash = 0;

	PIN(is_long);
	surplus *= is_long;
	size -= surplus;
	PIN(size);
#pragma unroll
	for (u32 n = 0; n < HASHED_TEXT_WORDS; n++)
		walk->head[n] = 0;
	read_user(walk->head, size % 256, text + surplus);
#pragma unroll
	for (u32 n = 0; n < HASHED_TEXT_WORDS; n++)
		hash = mix(hash ^ hash >> 32, walk->head[n]);
	return hash;
}

INLINE u32 thread_key(const struct slot *slot, const struct walk *walk)
{
	return slot->sample.tid | walk->file.tag << 24;
}

INLINE enum step list_frame(struct walk *walk, u64 address, u64 code, u64 position, u64 hash)
{
	walk->frame = (struct listed_frame){address, code, position, hash};
	return STEP_LISTED;
}

INLINE enum step list_entry_frame(struct walk *walk, u64 address)
{
	return list_frame(walk, address, 0, 0, 0);
}

/* Copies all the bytes or none. The size is rounded up to 8. */
INLINE void copy_object(struct slot *slot, u64 address, u64 size)
{
	u64 room = sizeof(struct section) + MAX_OBJECT_BYTES;

	/* In a raw capture, a low address is a tag. */
	if (address >= PAGE_BYTES)
		copy_section(slot, SECTION_MEMORY, address, (size + 7) & ~7ULL, MAX_OBJECT_BYTES,
			     LARGEST_RECORD - room);
}
