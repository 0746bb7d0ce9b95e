/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Lists the function of each JavaScript frame. The frames are on the machine stack, and user space
 * unwinds them. But they hold closures, which the next garbage collection moves.
 *
 *   fp + 8   return address
 *   fp       caller's fp
 *   fp - 8   context; other kinds of frame have an even number here
 *   fp - 16  JSFunction -> SharedFunctionInfo -> Script
 *
 * Native code may break the chain of frame pointers, so the stack is then searched for this shape.
 * A stale frame does no harm, since user space looks frames up by their addresses.
 */
#pragma once

struct v8_layout {
	u16 function_shared;
	u16 shared_script, shared_literal_id;
	u16 script_source, script_id;
};

struct v8_walk {
	u64 frame, pc; /* the next frame, and the PC in it if that is known */
	u64 floor; /* the stack below it is done */
	u64 script, script_hash; /* the last one */
};

#define V8_SEARCH_WORDS 24
#define V8_MAX_FRAME_BYTES 65536
#define V8_STRING_LENGTH 12
#define V8_DEBUG_INFO_SCRIPT 24

/* Lets user space tell whether the code that it reads later is the code that ran. */
INLINE u64 v8_position(u64 pc)
{
	u32 before;

	read_user(&before, sizeof(before), pc - sizeof(before));
	return (pc & 0xfffffff) << 32 | before;
}

/* Without a branch, which the verifier would follow for each word. */
INLINE enum step v8_search(struct walk *walk, struct v8_walk *own, u64 top)
{
	u64 start = own->floor, found = 0;

	if (start + 8 * (V8_SEARCH_WORDS + 2) > top || !read_head(walk, start, 8 * (V8_SEARCH_WORDS + 2)))
		return STEP_DONE;
#pragma unroll
	for (u64 n = 0; n < V8_SEARCH_WORDS; n++) {
		u64 is_far = (walk->head[n + 2] - (start + 8 * (n + 4))) / V8_MAX_FRAME_BYTES;

		PIN(is_far);
		found |= (walk->head[n] & walk->head[n + 1] & (is_far - 1) >> 63) << n;
	}

	u64 below = (found & -found) - 1, skipped = 0;

	PIN(below);
#pragma unroll
	for (u64 n = 0; n < V8_SEARCH_WORDS; n++)
		skipped += below >> n & 1;
	own->floor = start + 8 * skipped;
	own->frame = found ? own->floor + 16 : 0;
	own->pc = 0;
	return STEP_AGAIN;
}

/* It has no pointer in it, so it survives the collector. Each worker has a heap of its own. */
INLINE u64 v8_hash(struct slot *slot, struct walk *walk, struct v8_walk *own, u64 shared)
{
	const struct v8_layout *layout = (void *)walk->file.layout;

	read_head(walk, shared - 1, layout->shared_literal_id + 4);

	u64 script = head_word(walk, layout->shared_script);
	u32 literal_id = head_word(walk, layout->shared_literal_id);

	if (script != own->script) {
		read_head(walk, script - 1, layout->script_id + 8);
		/* Before V8 12, the inspector puts a DebugInfo in between, which points back. */
		if (walk->head[1] == shared)
			read_head(walk, walk->head[V8_DEBUG_INFO_SCRIPT / 8] - 1, layout->script_id + 8);

		u64 hash = mix(mix(0, slot->sample.tid), head_word(walk, layout->script_id) >> 32);
		u32 length;

		read_user(&length, sizeof(length), head_word(walk, layout->script_source) - 1 + V8_STRING_LENGTH);
		own->script = script;
		own->script_hash = mix(hash, length);
	}
	return mix(own->script_hash, literal_id) >> 4;
}

INLINE enum step v8_step(struct slot *slot, struct walk *walk)
{
	const struct v8_layout *layout = (void *)walk->file.layout;
	const u64 *registers = slot->sample.registers;
	struct v8_walk *own = (void *)walk->own;
	struct { u64 function, context, caller, return_address; } words;
	u64 top = slot->sample.copy_end;

	if (!FRESH(own->floor)) {
		int is_x86 = slot->sample.arch == 62;

		own->frame = is_x86 ? registers[6] : registers[29];
		own->floor = is_x86 ? registers[7] : registers[31];
		own->pc = is_x86 ? registers[16] : registers[32];
		walk->details[0] = v8_position(own->pc);
		return own->floor ? STEP_AGAIN : STEP_DONE;
	}

	u64 frame = own->frame, pc = own->pc;

	if (frame - own->floor >= V8_MAX_FRAME_BYTES || frame >= top || read_user(&words, sizeof(words), frame - 16))
		return v8_search(walk, own, top);
	own->floor = frame + 16;
	own->frame = words.caller;
	own->pc = words.return_address;
	if (!(words.function & words.context & 1))
		return STEP_AGAIN;

	u64 shared = read_user_word(words.function - 1 + layout->function_shared);

	if (!(shared & 1))
		return STEP_AGAIN;
	return list_frame(walk, frame, shared, v8_position(pc), v8_hash(slot, walk, own, shared));
}

/* Names are in the old generation, and a script's source is too large to copy. */
INLINE void v8_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
}
