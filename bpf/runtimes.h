/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Lists the frames of a thread's runtimes, each in a section of its sample. They are gone by the
 * time that user space reads the sample.
 *
 * The code that they run can be freed by then too, and other code can take its address. So each
 * frame carries a hash of its code, and the first sample with a new hash carries copies of the
 * objects that name the code.
 */
#pragma once

#include "listing.h"
#include "runtime_files.h"

#include "beam.h"
#include "cpython.h"
#include "luajit.h"
#include "perl.h"
#include "php.h"
#include "ruby.h"
#include "v8.h"

/* Each has the functions NAME_step and NAME_copy_code. The last field: it needs a 64-bit kernel. */
#define RUNTIMES(X)                             \
	X(cpython, SECTION_CPYTHON_FRAMES, 0)   \
	X(v8, SECTION_V8_FRAMES, 1)             \
	X(ruby, SECTION_RUBY_FRAMES, 1)         \
	X(php, SECTION_PHP_FRAMES, 1)           \
	X(perl, SECTION_PERL_FRAMES, 1)         \
	X(luajit, SECTION_LUAJIT_FRAMES, 1)     \
	X(beam, SECTION_BEAM_FRAMES, 1)

#define IS_CURRENT(tag_, needs_64) ((!needs_64 || sizeof(kernel_word) == 8) && walk->file.tag == tag_)

#define MAX_LISTS 3 /* of one process */

MAP(sent_hashes);

/* Where the next `size` bytes go, if there is room. */
INLINE void *slot_end(struct slot *slot, u64 size)
{
	u64 used = FRESH(slot->used) & ~7ULL;

	if (used > LARGEST_RECORD - size)
		return 0;
	PIN(used);
	return (void *)&slot->sample + used;
}

INLINE u64 *sent_hash_entry(u64 hash)
{
	u32 index = hash % SENT_HASHES;

	return map_lookup(MAP_REF(sent_hashes), &index);
}

INLINE enum step runtime_step(struct slot *slot, struct walk *walk)
{
#define CALL_STEP(name, tag, needs_64) \
	if (IS_CURRENT(tag, needs_64)) \
		return name##_step(slot, walk);
	RUNTIMES(CALL_STEP)
	return STEP_DONE;
}

STEP(list_next_frame)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct walk *walk = &slot->walk;

	/* Passed through memory, so that the verifier checks the rest once for all runtimes. */
	FRESH(walk->ending) = runtime_step(slot, walk);

	u64 step = FRESH(walk->ending);

	walk->ending = step == STEP_DONE ? LIST_COMPLETE : step == STEP_FAILED ? LIST_UNREADABLE : LIST_TOO_DEEP;
	if (step != STEP_LISTED)
		return step == STEP_AGAIN;

	struct listed_frame *frame = slot_end(slot, sizeof(*frame));
	u64 *sent = sent_hash_entry(walk->frame.hash);

	if (!frame || !sent || !walk->frames_left--)
		return 0;
	*frame = walk->frame;
	slot->used += sizeof(*frame);
	if (frame->code)
		walk->has_new_code |= *sent ^ frame->hash;
	return 1;
}

STEP(copy_next_code)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct walk *walk = &slot->walk;
	u64 position = FRESH(walk->next_listed) & ~7ULL;

	if (position >= walk->end_of_list || position > LARGEST_RECORD - sizeof(struct listed_frame))
		return 0;
	if (slot->used > LARGEST_RECORD - 2 * MAX_OBJECT_BYTES) /* the next sample copies the rest */
		return 0;
	PIN(position);
	walk->frame = *(struct listed_frame *)((void *)&slot->sample + position);
	walk->next_listed += sizeof(walk->frame);

	u64 *sent = sent_hash_entry(walk->frame.hash);

	if (!walk->frame.code || !sent || *sent == walk->frame.hash)
		return 1;
	*sent = walk->frame.hash;
#define CALL_COPY(name, tag, needs_64)                          \
	if (IS_CURRENT(tag, needs_64)) {                        \
		name##_copy_code(slot, walk, &walk->frame);     \
		return 1;                                       \
	}
	RUNTIMES(CALL_COPY)
	return 0;
}

/* Takes the first runtime that is left in walk->process. Returns whether there is one to list. */
GLOBAL(begin_list)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct walk *walk = &slot->walk;
	u64 lowest = walk->process.present & -walk->process.present;
	u64 index = 0;

	/* Without a branch: the verifier would check the rest for each. */
#pragma unroll
	for (u64 n = 1; n < LIST_TAGS; n++)
		index += n * (lowest >> n & 1);
	PIN(index);

	const struct mapped_runtime *mapped = &walk->process.mapped[index % LIST_TAGS];
	const struct runtime_file *file = map_lookup(MAP_REF(runtime_files), &mapped->file);
	struct frame_list *list = slot_end(slot, sizeof(*list));

	walk->process.present ^= lowest;
	if (!lowest || !file || !list)
		return 0;
	walk->file = *file;
	walk->bias = mapped->bias;
	walk->salt = walk->process.salt + file->salt;
	__builtin_memset(walk->own, 0, sizeof(walk->own));
	walk->details[0] = walk->details[1] = walk->has_new_code = 0;
	walk->frames_left = MAX_LISTED_FRAMES;
	walk->next_listed = slot->used += sizeof(*list);
	return 1;
}

GLOBAL(end_list)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct walk *walk = &slot->walk;
	u64 position = (FRESH(walk->next_listed) & ~7ULL) - sizeof(struct frame_list);

	if (position > LARGEST_RECORD - sizeof(struct frame_list))
		return 0;
	PIN(position);

	struct frame_list *list = (void *)&slot->sample + position;

	walk->end_of_list = slot->used;
	list->section.tag = walk->file.tag;
	list->section.size = slot->used - position - sizeof(list->section);
	list->salt = walk->salt;
	list->ending = walk->ending;
	list->details[0] = walk->details[0];
	list->details[1] = walk->details[1];
	if (walk->has_new_code)
		REPEAT(copy_next_code, number);
	return 0;
}

/* Inlined, since nested calls share 512 bytes of stack, of which each takes at least 32. */
INLINE void capture_runtimes(u32 number)
{
	if (!find_runtimes(number))
		return;
#pragma nounroll
	for (u32 n = 0; n < MAX_LISTS && begin_list(number); n++) {
		REPEAT(list_next_frame, number);
		end_list(number);
	}
}
