/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * A code object can be freed before Python reads the sample, as each module's is after its
 * import, and another can take its address. So frames carry a stamp of their code's content,
 * and the first sample with a new stamp brings copies of the objects that name it.
 */
#pragma once

MAP(told_stamps);

#define STAMP_FACTOR 0x9e3779b97f4a7c15ULL
#define MAX_OBJECT_BYTES (16 << 10) /* Python reads larger ones by itself */
#define STRING_IS_ASCII 16
#define MORE_STRING_FIELDS 24 /* at most, in one that is not */

INLINE u64 word_of(u64 address)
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

INLINE u64 *told_stamp(u64 stamp)
{
	u32 index = stamp % TOLD_STAMPS;

	return map_lookup(MAP_REF(told_stamps), &index);
}

/* Of 60 bits. A name is interned, so it has its hash; paths differ at their ends. */
INLINE u64 stamp_of(struct python_walk *walk, u64 code)
{
	const struct interpreter *python = &walk->interpreter;

	read_head(walk, code, python->code_bytes);

	u64 file = head_word(walk, python->code_file);
	u64 file_end = file + python->string_bytes + word_of(file + python->string_length);
	u64 stamp = (python->salt + code) * STAMP_FACTOR;

	stamp = (stamp + file) * STAMP_FACTOR;
	stamp = (stamp + word_of(file_end - 8)) * STAMP_FACTOR;
	stamp = (stamp + word_of(head_word(walk, python->code_name) + python->string_hash)) * STAMP_FACTOR;
	stamp = (stamp + head_word(walk, python->code_full_name)) * STAMP_FACTOR;
	stamp = (stamp + head_word(walk, python->code_lines)) * STAMP_FACTOR;
	stamp = (stamp + (u32)head_word(walk, python->code_first_line)) * STAMP_FACTOR >> 4;

	u64 *told = told_stamp(stamp);

	walk->has_news |= told ? *told ^ stamp : 0;
	return stamp;
}

INLINE void copy_object(struct slot *slot, u64 address, u64 size)
{
	u64 room = sizeof(struct section) + MAX_OBJECT_BYTES;

	/* In a raw capture, a low address is a tag. */
	if (address >= PAGE_BYTES)
		copy_section(slot, SECTION_MEMORY, address, (size + 7) & ~7ULL, MAX_OBJECT_BYTES, LARGEST_RECORD - room);
}

/* Without a branch: the verifier would follow both, for each string of each frame. */
INLINE void copy_string(struct slot *slot, const struct interpreter *python, u64 address)
{
	u64 state = word_of(address + python->string_hash + 8) >> python->string_kind_bit % 64;
	u64 more_fields = ~state / STRING_IS_ASCII % 2;
	u64 text_bytes = word_of(address + python->string_length) * (state & 7);

	PIN(more_fields);
	copy_object(slot, address, python->string_bytes + more_fields * MORE_STRING_FIELDS + text_bytes);
}

STEP(describe_code)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct python_walk *walk = &slot->python;
	const struct interpreter *python = &walk->interpreter;
	u64 position = *(volatile u64 *)&walk->next_listed & ~7ULL;

	if (position >= walk->end_of_list || position > LARGEST_RECORD - sizeof(struct python_frame))
		return 0;
	if (slot->used > LARGEST_RECORD - 2 * MAX_OBJECT_BYTES) /* the next sample goes on */
		return 0;
	PIN(position);

	const struct python_frame *frame = (void *)&slot->sample + position;
	u64 *told = told_stamp(frame->stamp);

	walk->next_listed += sizeof(*frame);
	if (!frame->code || !told || *told == frame->stamp)
		return 1;
	*told = frame->stamp;
	read_head(walk, frame->code, python->code_bytes);

	u64 name = head_word(walk, python->code_full_name);
	u64 file = head_word(walk, python->code_file);
	u64 lines = head_word(walk, python->code_lines);

	copy_object(slot, frame->code, python->code_bytes);
	copy_string(slot, python, name);
	copy_string(slot, python, file);
	copy_object(slot, lines, python->bytes_bytes + word_of(lines + python->bytes_length));
	return 1;
}
