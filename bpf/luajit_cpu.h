/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What differs between LuaJIT's interpreters for x86_64 and for arm64.
 *
 * A C frame whose `results` is negative has no Lua frames. The parser or the compiler runs in it.
 */
#pragma once

/* The native function that the interpreter has called, while it is being searched for. */
struct lua_helper {
	u64 frame_record, return_address;
	u64 base; /* what the interpreter had in a register, as far as that can be found */
};

#ifdef EM_X86_64

#define LUA_MACHINE EM_X86_64
#define LUA_BASE 1 /* rdx */
#define LUA_PC 3 /* rbx */
#define LUA_SPARE 6 /* rbp: the base or the lua_State, while rdx has another use */
#define LUA_NATIVE_SP 7
#define LUA_NATIVE_PC 16
#define LUA_C_FRAME_BYTES 80
#define LUA_PUSHED_WORDS 16

struct lua_c_frame {
	u64 unused;
	int results;
	u32 error_handler;
	u64 state, pc, previous;
};

INLINE void lua_start_helper_search(const u64 *registers, struct lua_helper *helper)
{
	helper->base = registers[LUA_SPARE];
}

/* Returns whether it has been found. If it uses rbp, it has pushed that near its frame's top. */
INLINE int lua_find_helper(struct walk *walk, struct lua_helper *helper, u64 c_frame, u64 stack, u64 stack_bytes)
{
	read_head(walk, c_frame - 8 * LUA_PUSHED_WORDS, 8 * LUA_PUSHED_WORDS);
	helper->return_address = walk->head[LUA_PUSHED_WORDS - 1];
#pragma unroll
	for (int n = LUA_PUSHED_WORDS - 2; n >= 0; n--) {
		if (FRESH(helper->base) - stack <= stack_bytes)
			break;
		helper->base = walk->head[n];
	}
	return 1;
}

#else

#define LUA_MACHINE 183 /* arm64 */
#define LUA_BASE 19
#define LUA_PC 21
#define LUA_SPARE 17 /* the caller's base, during a return */
#define LUA_NATIVE_SP 31
#define LUA_NATIVE_PC 32
#define LUA_C_FRAME_BYTES 208
#define LUA_FRAME_POINTER 29
#define LUA_LINK_REGISTER 30

struct lua_c_frame {
	u64 previous, pc, state, unused;
	u32 extra_results, error_handler;
	int results;
};

INLINE void lua_start_helper_search(const u64 *registers, struct lua_helper *helper)
{
	*helper = (struct lua_helper){registers[LUA_FRAME_POINTER], registers[LUA_LINK_REGISTER], registers[LUA_BASE]};
}

/* Follows one frame record. A function that uses x19 saves it right after its record. */
INLINE int lua_find_helper(struct walk *walk, struct lua_helper *helper, u64 c_frame, u64 stack, u64 stack_bytes)
{
	u64 record = helper->frame_record;

	if (record >= c_frame || !read_head(walk, record, 24) || walk->head[0] <= record)
		return 1;
	helper->frame_record = walk->head[0];
	helper->return_address = walk->head[1] % (1ULL << 48);
	if (walk->head[2] - stack <= stack_bytes)
		helper->base = walk->head[2];
	return 0;
}

#endif
