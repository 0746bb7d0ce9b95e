/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Lists LuaJIT's frames. ebpfprof/runtimes/luajit/blocked_threads.py does the same for blocked
 * threads.
 *
 * No variable leads to the running lua_State. But each entry into the VM has a "C frame" on the
 * machine stack that points to its state, and the state points back to its innermost C frame.
 *
 * A frame's code is a prototype, with the number of the next instruction as its position, or the
 * number of a built-in function. If a trace is running, it comes first. An entry frame follows the
 * frames of each C frame.
 *
 * The details are the innermost C frame, and the address of the pointer to the table of traces if
 * a trace is running.
 */
#pragma once

#include "luajit_cpu.h"

#define LUA_VM_BLOCK_BYTES 16
#define LUA_VM_BLOCKS 1536

struct lua_layout {
	u64 vm_start; /* the link address of the interpreter */
	u32 vm_bytes;
	u32 vm_state, trace_base, traces; /* offsets from global_State */
	/* A bit for each block of the interpreter. A call that returns there has not saved the base. */
	u8 has_unsaved_base[LUA_VM_BLOCKS / 8];
};

/* The phases from LUA_TRY_ on each try one place where the innermost frame's base may be. */
enum lua_phase {
	LUA_START,
	LUA_SCAN,
	LUA_CHECK_C_FRAME,
	LUA_FIND_HELPER,
	LUA_LEAVE_C_FRAME,
	LUA_WALK,
	LUA_TRY_RUNNING,
	LUA_TRY_CALLER,
	LUA_TRY_CALLEE,
	LUA_TRY_RETURNING,
	LUA_TRY_SPARE,
	LUA_TRY_SAVED,
};

struct lua_walk {
	u64 phase, scan, state, saved_base, stack, stack_end, is_saved_base_current;
	u64 running_base, is_in_helper;
	u64 base, pc, must_contain_pc, is_repeated;
	u64 c_frame_address;
	struct lua_c_frame c_frame;
	union {
		struct lua_helper helper;
		/* The slots below the base. Only a continuation has the first two. */
		struct lua_slots {
			u64 continuation, continuation_pc, function, link;
		} slots;
	};
};

_Static_assert(sizeof(struct lua_walk) <= sizeof(((struct walk *)0)->own), "");

#define LUA_SCAN_BYTES 256
#define LUA_MAX_STACK_BYTES (1 << 21)
#define LUA_INTERPRETING -1
#define LUA_IN_C_FUNCTION -2

#define LUA_POINTER_BITS 47
#define LUA_TAG_FUNCTION 0x1fff7
#define LUA_TAG_THREAD 0x1fff9
#define LUA_TYPE_THREAD 6

/* A frame's link is its caller's PC, or the distance to its caller's base with one of these. */
#define LUA_LINK_C 1 /* of the low two bits */
#define LUA_LINK_CONTINUATION 2
#define LUA_LINK_VARARG 3
#define LUA_FFI_CALLBACK 1 /* as a continuation */

#define LUA_OBJECT_TYPE 9
#define LUA_STATE_GLOBAL 16
#define LUA_STATE_BASE 32
#define LUA_STATE_STACK_END 48
#define LUA_STATE_STACK 56
#define LUA_STATE_C_FRAME 80
#define LUA_FUNCTION_KIND 10 /* 0 for Lua, 1 for C, or the number of a built-in function */
#define LUA_FUNCTION_CODE 32
#define LUA_PROTO_INSTRUCTIONS 12
#define LUA_PROTO_CONSTANTS 32 /* the objects lie below this address */
#define LUA_PROTO_OBJECTS 48
#define LUA_PROTO_SIZE 56
#define LUA_PROTO_FILE 64
#define LUA_PROTO_LINES 72
#define LUA_PROTO_BYTES 104
#define LUA_STRING_ID 12
#define LUA_STRING_LENGTH 20
#define LUA_STRING_BYTES 24
#define LUA_MAX_FILE_BYTES 256
#define LUA_HASHED_OBJECTS 8
#define LUA_COPIED_OBJECTS 32
#define LUA_COPIED_OBJECT_BYTES 64
#define LUA_TRACE_COUNTS 8
#define LUA_TRACE_SNAPSHOTS_COUNT 10
#define LUA_TRACE_IR 32
#define LUA_TRACE_FIRST_CONSTANT 40
#define LUA_TRACE_ENTRIES_COUNT 44
#define LUA_TRACE_SNAPSHOTS 48
#define LUA_TRACE_ENTRIES 56
#define LUA_TRACE_START 72
#define LUA_TRACE_CODE 88
#define LUA_TRACE_BYTES 104
#define LUA_CONSTANTS_END 0x8000
#define LUA_IS_TRACE 1 /* added to the code */

INLINE const struct lua_layout *lua_layout(const struct walk *walk)
{
	return (const void *)walk->file.layout;
}

INLINE int lua_is_in_stack(const struct lua_walk *lua, u64 address)
{
	return address - lua->stack <= lua->stack_end - lua->stack;
}

/* Looks for words that could be a C frame, which is aligned to 16 bytes. */
INLINE enum step lua_scan(struct slot *slot, struct walk *walk, struct lua_walk *lua)
{
	if (lua->scan >= slot->sample.copy_end || read_user(walk->head, LUA_SCAN_BYTES + sizeof(struct lua_c_frame), lua->scan))
		return STEP_DONE;
#pragma unroll
	for (u32 n = 0; n < LUA_SCAN_BYTES; n += 16) {
		const struct lua_c_frame *frame = (void *)walk->head + n;
		u32 sizes = (frame->results + LUA_MAX_STACK_BYTES) | (frame->error_handler + 1);

		if (!((frame->state - PAGE_BYTES) >> LUA_POINTER_BITS | sizes / (2 * LUA_MAX_STACK_BYTES))) {
			lua->scan += n;
			lua->phase = LUA_CHECK_C_FRAME;
			return STEP_AGAIN;
		}
	}
	lua->scan += LUA_SCAN_BYTES;
	return STEP_AGAIN;
}

/* The interpreter calls some helpers without saving the base. */
INLINE enum step lua_check_helper(struct walk *walk, struct lua_walk *lua)
{
	const struct lua_layout *layout = lua_layout(walk);

	if (!lua_find_helper(walk, &lua->helper, lua->c_frame_address, lua->stack, lua->stack_end - lua->stack))
		return STEP_AGAIN;

	u64 block = (FRESH(lua->helper.return_address) - walk->bias - layout->vm_start) / LUA_VM_BLOCK_BYTES;

	lua->phase = LUA_WALK;
	PIN(block);
	if (block < LUA_VM_BLOCKS && layout->has_unsaved_base[block / 8] >> block % 8 & 1) {
		lua->phase = LUA_TRY_RUNNING;
		lua->is_in_helper = 1;
		lua->running_base = lua->helper.base;
	}
	return STEP_AGAIN;
}

INLINE enum step lua_list_trace(struct walk *walk, u64 trace)
{
	if (!read_head(walk, trace, LUA_TRACE_BYTES))
		return STEP_AGAIN;

	u64 hash = mix(walk->salt, head_word(walk, LUA_TRACE_COUNTS) >> 16); /* not the GC's marks */

	hash = mix(mix(hash, head_word(walk, LUA_TRACE_START)), head_word(walk, LUA_TRACE_CODE));
	hash = mix(mix(hash, head_word(walk, LUA_TRACE_FIRST_CONSTANT)), trace);
	return list_frame(walk, 0, trace + LUA_IS_TRACE, 0, hash >> 4);
}

/* The innermost state's base is current only while a C function runs. */
INLINE enum step lua_find_base(struct slot *slot, struct walk *walk, struct lua_walk *lua, u64 global)
{
	const struct lua_layout *layout = lua_layout(walk);
	const u64 *registers = slot->sample.registers;
	u64 vm = walk->bias + layout->vm_start, trace_base = read_user_word(global + layout->trace_base);
	int vm_state = read_user_word(global + layout->vm_state);

	walk->details[0] = lua->c_frame_address;
	if (trace_base) {
		lua->base = trace_base;
		lua->pc = 0;
		walk->details[1] = global + layout->traces;
		if (vm_state <= 0) /* on arm64, or the trace has called the garbage collector */
			return STEP_AGAIN;
		return lua_list_trace(walk, read_user_word(read_user_word(walk->details[1]) + 8 * vm_state));
	}
	if (registers[LUA_NATIVE_PC] - vm < layout->vm_bytes && lua->c_frame_address - registers[LUA_NATIVE_SP] < LUA_C_FRAME_BYTES) {
		lua->phase = LUA_TRY_RUNNING;
		lua->running_base = registers[LUA_BASE];
		lua->is_saved_base_current = vm_state != LUA_INTERPRETING || registers[LUA_SPARE] == lua->state;
	} else if (vm_state != LUA_IN_C_FUNCTION && lua->c_frame.results >= 0) {
		lua->phase = LUA_FIND_HELPER;
		lua_start_helper_search(registers, &lua->helper);
	}
	return STEP_AGAIN;
}

INLINE enum step lua_check_c_frame(struct slot *slot, struct walk *walk, struct lua_walk *lua)
{
	u64 address = lua->scan;

	lua->phase = LUA_SCAN;
	lua->scan += 16;
	read_user(&lua->c_frame, sizeof(lua->c_frame), address);
	read_head(walk, lua->c_frame.state, LUA_STATE_C_FRAME + 8);
	if ((u8)head_word(walk, LUA_OBJECT_TYPE) != LUA_TYPE_THREAD || (head_word(walk, LUA_STATE_C_FRAME) & ~3ULL) != address)
		return STEP_AGAIN;
	lua->phase = LUA_WALK;
	lua->c_frame_address = address;
	lua->state = lua->c_frame.state;
	lua->stack = head_word(walk, LUA_STATE_STACK);
	lua->stack_end = head_word(walk, LUA_STATE_STACK_END);
	lua->base = lua->saved_base = head_word(walk, LUA_STATE_BASE);
	lua->pc = lua->c_frame.pc;
	lua->must_contain_pc = lua->is_repeated = 0;
	return walk->details[0] ? STEP_AGAIN : lua_find_base(slot, walk, lua, head_word(walk, LUA_STATE_GLOBAL));
}

INLINE enum step lua_leave_c_frame(struct walk *walk, struct lua_walk *lua)
{
	u64 address = lua->c_frame_address;

	lua->c_frame_address = lua->c_frame.previous & ~3ULL;
	if (lua->c_frame_address) {
		if (lua->c_frame_address <= address || read_user(&lua->c_frame, sizeof(lua->c_frame), lua->c_frame_address))
			return STEP_FAILED;
		lua->phase = LUA_WALK;
		lua->pc = lua->pc ?: lua->c_frame.pc;
	} else { /* another state may have resumed this one */
		lua->phase = LUA_SCAN;
		lua->scan = address + LUA_C_FRAME_BYTES;
	}
	return list_entry_frame(walk, address);
}

/* The call before a return address says how far the callee's base is above the caller's. */
INLINE u64 lua_callers_base(u64 base, u64 pc)
{
	return base - 16 - 8 * (u8)(read_user_word(pc - 4) >> 8);
}

INLINE void lua_follow_link(struct lua_walk *lua)
{
	u64 link = lua->slots.link;
	int is_continuation = link % 8 == LUA_LINK_CONTINUATION;

	lua->phase = LUA_WALK;
	lua->is_repeated = link % 8 == LUA_LINK_VARARG; /* such a function has two frames */
	lua->must_contain_pc = link % 4 == 0;
	if (link % 4 == 0) {
		lua->base = lua_callers_base(lua->base, link);
		lua->pc = link;
		return;
	}
	lua->base -= link & ~7ULL;
	lua->pc = is_continuation ? lua->slots.continuation_pc : 0;
	if (link % 4 == LUA_LINK_C || (is_continuation && lua->slots.continuation == LUA_FFI_CALLBACK))
		lua->phase = LUA_LEAVE_C_FRAME;
}

/*
 * The interpreter has the base and the PC in registers. During a call or a return, the two belong
 * to different frames, and the result overwrites the function.
 */
INLINE void lua_choose_base(const u64 *registers, struct lua_walk *lua)
{
	u64 phase = lua->phase;

	lua->base = lua->running_base;
	lua->pc = registers[LUA_PC];
	lua->must_contain_pc = phase <= LUA_TRY_CALLER;
	if (phase == LUA_TRY_CALLER)
		lua->base = lua_callers_base(lua->base, lua->pc);
	else if (phase == LUA_TRY_SPARE)
		lua->base = registers[LUA_SPARE];
	else if (phase == LUA_TRY_SAVED)
		lua->base = lua->is_saved_base_current ? lua->saved_base : 0;
}

/* A constant of the prototype in `head`, counted from 1. */
INLINE u64 lua_object(const struct walk *walk, u32 number)
{
	return read_user_word(head_word(walk, LUA_PROTO_CONSTANTS) - 8 * number);
}

/*
 * A prototype can take the address of a freed one with the same file, lines and size. So its hash
 * covers what names its callees: the end of its bytecode, the end of its variables' names, and its
 * first constants. Strings reuse addresses too, so their ids stand for them. This overwrites `head`.
 */
INLINE u64 lua_hash_prototype(struct walk *walk)
{
	walk->frame.hash = mix(walk->salt, read_user_word(head_word(walk, LUA_PROTO_FILE) + LUA_STRING_ID));
#pragma nounroll
	for (u32 n = 1; n <= LUA_HASHED_OBJECTS && n <= (u32)head_word(walk, LUA_PROTO_OBJECTS); n++) {
		u64 id = read_user_word(lua_object(walk, n) + LUA_STRING_ID);

		FRESH(walk->frame.hash) = mix(walk->frame.hash, id);
	}

	u32 instructions = head_word(walk, LUA_PROTO_INSTRUCTIONS), size = head_word(walk, LUA_PROTO_SIZE);
	u64 code = FRESH(walk->frame.code) + LUA_PROTO_BYTES, hash = mix(FRESH(walk->frame.hash), code);

	hash = mix(mix(hash, (u64)instructions << 32 | size), head_word(walk, LUA_PROTO_LINES));
	hash = mix(hash, hash_end_of_text(walk, code, 4ULL * instructions));
	return mix(hash, hash_end_of_text(walk, code, size - LUA_PROTO_BYTES)) >> 4;
}

/* Fills in walk->frame, whose code is 0 if there is nothing to show. Returns whether it is valid. */
INLINE int lua_read_frame(struct walk *walk, struct lua_walk *lua)
{
	u64 tag = lua->slots.function >> LUA_POINTER_BITS;

	walk->frame = (struct listed_frame){0};
	if (tag != LUA_TAG_FUNCTION) /* a thread takes the function's place while an error is raised */
		return tag == LUA_TAG_THREAD && lua->phase == LUA_WALK;
	if (!read_head(walk, lua->slots.function % (1ULL << LUA_POINTER_BITS), LUA_FUNCTION_CODE + 8))
		return 0;

	u64 kind = (u8)head_word(walk, LUA_FUNCTION_KIND), code = head_word(walk, LUA_FUNCTION_CODE);

	if (kind) {
		walk->frame.code = kind; /* a C function is listed, since it separates its caller and callee */
		walk->frame.hash = mix(walk->salt, kind) >> 4;
		return !lua->must_contain_pc;
	}
	if (!read_head(walk, code - LUA_PROTO_BYTES, LUA_PROTO_LINES + 8))
		return 0;

	u64 position = (lua->pc - code) / 4;

	if (position <= (u32)head_word(walk, LUA_PROTO_INSTRUCTIONS))
		walk->frame.position = position;
	else if (lua->must_contain_pc)
		return 0;
	walk->frame.code = code - LUA_PROTO_BYTES;
	walk->frame.hash = lua_hash_prototype(walk);
	return 1;
}

INLINE enum step lua_next_frame(struct slot *slot, struct walk *walk, struct lua_walk *lua)
{
	u64 phase = lua->phase;

	if (phase != LUA_WALK) {
		lua_choose_base(slot->sample.registers, lua);
	} else if (lua->base - lua->stack <= 16 || lua->c_frame.results < 0) {
		lua->phase = LUA_LEAVE_C_FRAME;
		lua->pc = 0;
		return STEP_AGAIN;
	}
	read_user(&lua->slots, sizeof(lua->slots), lua->base - sizeof(lua->slots));
	if (!lua_is_in_stack(lua, FRESH(lua->base))) {
		goto no_frame;
	} else if (phase == LUA_TRY_RETURNING) { /* only the link is left */
		if (lua->pc < LUA_MAX_STACK_BYTES && lua->pc % 4 && !lua->is_in_helper)
			lua->slots.link = lua->pc;
		else if (!lua->is_in_helper)
			goto no_frame;
		walk->frame.code = 0;
	} else if (!lua_read_frame(walk, lua)) {
		goto no_frame;
	}
	if (FRESH(lua->is_repeated))
		walk->frame.code = 0;
	lua_follow_link(lua);
	return FRESH(walk->frame.code) ? STEP_LISTED : STEP_AGAIN;

no_frame:
	phase = FRESH(lua->phase);
	lua->phase = phase + 1;
	return phase == LUA_WALK || phase == LUA_TRY_SAVED ? STEP_FAILED : STEP_AGAIN;
}

INLINE enum step luajit_step(struct slot *slot, struct walk *walk)
{
	struct lua_walk *lua = (void *)walk->own;

	if (lua->phase == LUA_START) {
		if (slot->sample.arch != LUA_MACHINE)
			return STEP_DONE;
		lua->scan = (slot->sample.registers[LUA_NATIVE_SP] + 15) & ~15ULL;
		lua->phase = LUA_SCAN;
	}
	if (FRESH(lua->phase) == LUA_SCAN)
		return lua_scan(slot, walk, lua);
	if (lua->phase == LUA_CHECK_C_FRAME)
		return lua_check_c_frame(slot, walk, lua);
	if (lua->phase == LUA_FIND_HELPER)
		return lua_check_helper(walk, lua);
	if (lua->phase == LUA_LEAVE_C_FRAME)
		return lua_leave_c_frame(walk, lua);
	return lua_next_frame(slot, walk, lua);
}

INLINE void luajit_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
	u64 code = frame->code & ~(u64)LUA_IS_TRACE;

	if (code < PAGE_BYTES || !read_head(walk, code, LUA_PROTO_BYTES))
		return;
	if (frame->code & LUA_IS_TRACE) {
		u32 first_constant = head_word(walk, LUA_TRACE_FIRST_CONSTANT);

		copy_object(slot, code, LUA_TRACE_BYTES);
		copy_object(slot, head_word(walk, LUA_TRACE_SNAPSHOTS), 12 * (u16)head_word(walk, LUA_TRACE_SNAPSHOTS_COUNT));
		copy_object(slot, head_word(walk, LUA_TRACE_ENTRIES), 4 * (u32)head_word(walk, LUA_TRACE_ENTRIES_COUNT));
		copy_object(slot, head_word(walk, LUA_TRACE_IR) + 8 * first_constant, 8 * (LUA_CONSTANTS_END - first_constant));
	} else {
		u64 file = head_word(walk, LUA_PROTO_FILE);
		u32 length = read_user_word(file + LUA_STRING_LENGTH);
		u32 size = head_word(walk, LUA_PROTO_SIZE);

		copy_object(slot, code, size <= MAX_OBJECT_BYTES ? size : LUA_PROTO_BYTES);
		copy_object(slot, file, LUA_STRING_BYTES + (length < LUA_MAX_FILE_BYTES ? length : LUA_MAX_FILE_BYTES));
		/* Some of its constants are the names of the functions that it calls. */
#pragma nounroll
		for (u32 n = 1; n <= LUA_COPIED_OBJECTS && n <= (u32)head_word(walk, LUA_PROTO_OBJECTS); n++)
			copy_object(slot, lua_object(walk, n), LUA_COPIED_OBJECT_BYTES);
	}
}
