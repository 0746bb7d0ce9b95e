/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Lists the control frames of the Ruby fiber that a thread runs.
 *
 *   address   the method entry, or 0. Bit 0 is set if the entry has the frame's name.
 *   code      the body of the instruction sequence, or the method entry of a C function
 *   position  the PC, in words from the start of the instructions; 0 if it is not known
 *
 * ebpfprof/runtimes/ruby/remote.py does the same for blocked threads, and objects.py reads the copies.
 */
#pragma once

MAP(ruby_frames);

/* ebpfprof/runtimes/ruby/layout.py describes the fields. */
struct ruby_layout {
	u64 tls_slot, tls_offset;
	u64 symbols, class_path_id, vm;
	u16 dtv_entry_bytes, tls_words, sp_register;
	u16 frame_bytes, line_table, embedded_text;
	u16 singleton_flag, class_path, attached, attached_id, shapes;
};

#define RUBY_PENDING 8

struct ruby_walk {
	u64 pending_count;
	union {
		struct {
			u64 next_word, words_left, is_started;
			u64 next_frame, end;
			u64 pc, iseq, flags, key; /* of the current frame */
			u64 env, hops;
			struct ruby_env { u64 method, outer, flags; } env_data;
			u32 is_entry_next, index;
		};
		struct {
			struct ruby_copy {
				u64 address;
				u32 size, role;
			} pending[RUBY_PENDING];
			u64 copies_left, has_missed;
			u64 id, values, shapes; /* of the current search */
		};
	};
};

/* The value of ruby_frames. */
struct ruby_frame {
	u64 check;
	struct listed_frame listed;
};

#define RUBY_FRAMES 4096
#define RUBY_MAX_HOPS 32 /* blocks within blocks */
#define RUBY_MAX_COPIES 192 /* in 3.2, each variable of a class takes one */
#define RUBY_STACK_WORDS 48
#define RUBY_TAG_REACH (128 << 10) /* the native stacks of two fibers are further apart */

#define RUBY_OBJECT_BYTES 40
#define RUBY_TYPE(flags) ((flags) & 0x1f)
#define RUBY_CLASS 2
#define RUBY_MODULE 3
#define RUBY_STRING 5
#define RUBY_ARRAY 7
#define RUBY_MOVED 0x1e
#define RUBY_EMBED_BIT 13 /* set in an embedded array, and clear in an embedded string */
#define RUBY_MEMO_TYPE(flags) ((flags) & 0xf01f)
#define RUBY_CREF 0x101a
#define RUBY_SVAR 0x201a
#define RUBY_METHOD_ENTRY 0x601a
#define RUBY_ISEQ 0x701a

#define RUBY_MAGIC(flags) ((flags) >> 16 & 0x7fff)
#define RUBY_TOP_FRAME 0x4444
#define RUBY_CFUNC_FRAME 0x5555
#define RUBY_IFUNC_FRAME 0x6666
#define RUBY_DUMMY_FRAME 0x7999
#define RUBY_ENV_IS_LOCAL 0x02
#define RUBY_FINISH 0x20 /* the evaluator returns when this frame does */
#define RUBY_BMETHOD 0x40 /* a block that define_method has made a method */

#define RUBY_BODY_BYTES 152
#define RUBY_LAST_OPERATOR 1023 /* any number between the IDs of operators and the others */

INLINE const struct ruby_layout *ruby_layout(const struct walk *walk)
{
	return (const void *)walk->file.layout;
}

INLINE u64 ruby_tls_start(const struct walk *walk)
{
	const struct ruby_layout *ruby = ruby_layout(walk);
	u64 slot = ruby->tls_slot ? read_user_word(walk->bias + ruby->tls_slot) : 0;

	if (!ruby->dtv_entry_bytes)
		return walk->thread_pointer + slot + ruby->tls_offset;

	u64 dtv = read_user_word(walk->thread_pointer + 8);

	return read_user_word(dtv + slot * ruby->dtv_entry_bytes) + ruby->tls_offset;
}

/*
 * Before 3.3, a thread has its control frames on its native stack, in a frame of 1 MiB that exceeds
 * the limit of a copy. Later samples skip it. Its first word is always 0, and the outermost control
 * frame's environment never is.
 */
INLINE void ruby_skip_vm_stack(struct slot *slot, struct walk *walk, u64 start, u64 end)
{
	struct large_frame *frame = (void *)walk->head;

	if (!(slot->sample.flags & SAMPLE_CUT) || walk->thread_pointer - end >= RUBY_TAG_REACH)
		return;
	*frame = (struct large_frame){end, end - start, ruby_layout(walk)->frame_bytes - 32};
	map_update(MAP_REF(large_frames), &slot->sample.pid, frame, 0);
}

/*
 * Tries one word as the pointer to the execution context. Stripping hides which thread-local variable
 * has it. And during a switch of fibers, the variable is set while the thread is still on the old
 * native stack, where the old context is then found. A context's innermost tag is on its native stack.
 */
INLINE enum step ruby_find_context(struct slot *slot, struct walk *walk, struct ruby_walk *own)
{
	const struct ruby_layout *ruby = ruby_layout(walk);
	u64 address = read_user_word(own->next_word), sp = slot->sample.registers[ruby->sp_register % 32];
	const struct { u64 stack, words, frame, tag; } *context = (void *)walk->head;

	own->next_word += 8;
	own->words_left--;
	if (address < PAGE_BYTES || !read_head(walk, address, sizeof(*context)))
		return STEP_AGAIN;

	u64 end = context->stack + 8 * context->words, is_near = context->tag - sp < RUBY_TAG_REACH;

	if (context->words >> 32 || context->frame <= context->stack || context->frame >= end ||
	    (end - context->frame) % ruby->frame_bytes || (own->end && !is_near))
		return STEP_AGAIN;
	own->next_frame = context->frame;
	own->end = end;
	own->next_word = sp;
	own->words_left = is_near ? 0 : RUBY_STACK_WORDS;
	walk->details[0] = context->tag;
	ruby_skip_vm_stack(slot, walk, context->stack, end);
	return STEP_AGAIN;
}

INLINE u64 ruby_check(u64 key, const struct listed_frame *frame)
{
	return mix(mix(mix(mix(key, frame->address), frame->code), frame->position), frame->hash);
}

/*
 * Compaction moves objects, and makes their pages unreadable meanwhile. A frame that needs such an
 * object is listed as it was in an earlier sample. `check` also detects a torn entry.
 */
INLINE enum step ruby_end_frame(struct walk *walk, struct ruby_walk *own, int is_read)
{
	own->index = (own->key >> 32) % RUBY_FRAMES;

	struct ruby_frame *earlier = map_lookup(MAP_REF(ruby_frames), &own->index);

	own->env = 0;
	if (!earlier)
		return STEP_FAILED;
	if (!is_read)
		walk->frame = earlier->listed;

	u64 check = ruby_check(own->key, &walk->frame);

	if (earlier->check == check)
		return STEP_LISTED;
	if (!is_read)
		return STEP_FAILED;
	*earlier = (struct ruby_frame){check, walk->frame};
	return STEP_LISTED;
}

/* `head` has the method entry, if there is one. */
INLINE enum step ruby_list_frame(struct walk *walk, struct ruby_walk *own, u64 method)
{
	u64 hash = walk->salt;

	if (method) {
		u64 definition = walk->head[2], owner = walk->head[4];

		hash = mix(mix(mix(hash, definition), owner), read_user_word(definition + 40)); /* its serial */
	}
	if (RUBY_MAGIC(own->flags) == RUBY_CFUNC_FRAME) {
		list_frame(walk, method | 1, method, 0, hash >> 4);
		return ruby_end_frame(walk, own, method != 0);
	}
	read_head(walk, own->iseq, 24);

	u64 body = walk->head[2], is_named = own->flags / RUBY_BMETHOD % 2;

	if (RUBY_MEMO_TYPE(walk->head[0]) != RUBY_ISEQ || !read_head(walk, body, RUBY_BODY_BYTES))
		return ruby_end_frame(walk, own, 0);
	/* The size, the instructions, the path, the label, the first line and the table of lines. */
	hash = mix(mix(mix(mix(hash, body + is_named), walk->head[0]), walk->head[1]), walk->head[8]);
	hash = mix(mix(mix(hash, walk->head[10]), walk->head[11]), head_word(walk, ruby_layout(walk)->line_table));

	/* A JIT sets the PC of a new frame only before a call. */
	u64 position = (own->pc - walk->head[1]) / 8;

	list_frame(walk, method | is_named, body, position > walk->head[0] >> 32 ? 0 : position, hash >> 4);
	return ruby_end_frame(walk, own, 1);
}

/* Looks at one environment. A block has its method entry in an outer one. */
INLINE enum step ruby_step(struct slot *slot, struct walk *walk)
{
	struct ruby_walk *own = (void *)walk->own;
	struct ruby_env *env = &own->env_data;

	if (!own->is_started) {
		own->is_started = 1;
		own->next_word = ruby_tls_start(walk);
		own->words_left = ruby_layout(walk)->tls_words;
		return STEP_AGAIN;
	}
	if (own->words_left)
		return ruby_find_context(slot, walk, own);
	if (!own->env) {
		if (own->is_entry_next) {
			own->is_entry_next = 0;
			return list_entry_frame(walk, 0);
		}
		if (own->next_frame >= own->end)
			return STEP_DONE;
		read_head(walk, own->next_frame, 40);
		own->next_frame += ruby_layout(walk)->frame_bytes;
		own->pc = walk->head[0];
		own->iseq = walk->head[2];
		own->env = walk->head[4];
		own->hops = 0;
	}
	if (read_user(env, sizeof(*env), own->env - 16) || !(env->flags & 1))
		return STEP_FAILED;
	if (!own->hops++) {
		u64 magic = RUBY_MAGIC(env->flags);

		/* A top frame without a PC loads an extension, and has no evaluator. */
		if (magic == RUBY_DUMMY_FRAME || magic == RUBY_IFUNC_FRAME || (magic == RUBY_TOP_FRAME && !own->pc)) {
			own->env = 0;
			return STEP_AGAIN;
		}
		own->flags = env->flags;
		own->is_entry_next = env->flags & RUBY_FINISH;
		own->key = mix(mix(mix(walk->salt, own->pc), own->iseq), env->method);
	}
	if (env->method) {
		read_head(walk, env->method, RUBY_OBJECT_BYTES);
		/* Special variables such as $~ take the entry's place, and keep the entry. */
		if (RUBY_MEMO_TYPE(walk->head[0]) == RUBY_SVAR)
			read_head(walk, env->method = walk->head[1], RUBY_OBJECT_BYTES);
		if (RUBY_MEMO_TYPE(walk->head[0]) == RUBY_CREF)
			env->method = 0;
		else if (env->method && RUBY_MEMO_TYPE(walk->head[0]) != RUBY_METHOD_ENTRY)
			return ruby_end_frame(walk, own, 0);
	}
	if (env->method || env->flags & RUBY_ENV_IS_LOCAL || own->hops > RUBY_MAX_HOPS)
		return ruby_list_frame(walk, own, env->method);
	own->env = env->outer & ~3ULL;
	return STEP_AGAIN;
}

/* What an object is needed for. */
enum ruby_role {
	RUBY_AS_BYTES,
	RUBY_AS_BODY,
	RUBY_AS_PATHS,
	RUBY_AS_DEFINITION,
	RUBY_AS_TABLE,
	RUBY_AS_TABLE_ENTRY,
	RUBY_AS_SHAPE,
	/* Compaction can move these. */
	RUBY_AS_METHOD,
	RUBY_AS_ID_ARRAYS,
	RUBY_AS_ID_ARRAY,
	RUBY_AS_NAME, /* a string, or a class or a pair of paths that leads to one */
	RUBY_POINTER_TO = 16, /* added to another role */
};

INLINE void ruby_push(struct ruby_walk *own, u32 role, u64 address, u64 size)
{
	own->pending[own->pending_count++ % RUBY_PENDING] = (struct ruby_copy){address, size, role};
}

INLINE void ruby_push_body(struct walk *walk, struct ruby_walk *own)
{
	u16 table = ruby_layout(walk)->line_table;
	u64 words = walk->head[0] >> 32;

	ruby_push(own, RUBY_AS_BYTES, head_word(walk, table), 12 * head_word(walk, table + 16));
	/* The index has 54 positions in its first 48 bytes, and then 512 in each 80. */
	ruby_push(own, RUBY_AS_BYTES, head_word(walk, table + 24), 48 + 80 * ((words + 511 - 54) / 512));
	ruby_push(own, RUBY_AS_NAME, walk->head[8], RUBY_OBJECT_BYTES);
	ruby_push(own, RUBY_AS_NAME, walk->head[10], RUBY_OBJECT_BYTES);
}

/* A singleton class leads to its object, and another class to its path. */
INLINE void ruby_push_class(struct walk *walk, struct ruby_walk *own, u64 class)
{
	const struct ruby_layout *ruby = ruby_layout(walk);
	int is_singleton = (walk->head[0] & (ruby->singleton_flag | 1)) == ruby->singleton_flag;

	if (ruby->class_path)
		return ruby_push(own, RUBY_POINTER_TO | RUBY_AS_NAME,
				 class + (is_singleton ? ruby->attached : ruby->class_path), RUBY_OBJECT_BYTES);
	own->id = is_singleton ? ruby->attached_id : read_user_word(walk->bias + ruby->class_path_id);
	own->values = walk->head[4];
	ruby_push(own, RUBY_AS_BYTES, walk->bias + ruby->class_path_id, 8);
	if (!ruby->shapes)
		return ruby_push(own, RUBY_POINTER_TO | RUBY_AS_TABLE, walk->head[3] + 8, 56);

	u64 vm = read_user_word(walk->bias + ruby->vm);

	own->shapes = read_user_word(vm + ruby->shapes);
	ruby_push(own, RUBY_AS_SHAPE, own->shapes + 32 * (walk->head[0] >> 32), 32);
	ruby_push(own, RUBY_AS_BYTES, vm + ruby->shapes, 8);
	ruby_push(own, RUBY_AS_BYTES, walk->bias + ruby->vm, 8);
}

/* Pushes what the object in `head` refers to. */
INLINE void ruby_follow(struct walk *walk, struct ruby_walk *own, u64 address, u32 role)
{
	const struct ruby_layout *ruby = ruby_layout(walk);
	const u64 *head = walk->head;
	u64 type = RUBY_TYPE(head[0]), is_flag_set = head[0] >> RUBY_EMBED_BIT & 1;
	u32 next = RUBY_AS_NAME, size = RUBY_OBJECT_BYTES;

	if (role >= RUBY_AS_METHOD && type == RUBY_MOVED) {
		next = role, address = head[2];
	} else if (role == RUBY_AS_BODY) {
		return ruby_push_body(walk, own);
	} else if (role == RUBY_AS_PATHS) { /* as it was given, and the real one or nil */
		address = head[1] >= PAGE_BYTES ? head[1] : head[0];
	} else if (role == RUBY_AS_METHOD) {
		ruby_push(own, RUBY_AS_NAME, head[4], size);
		next = RUBY_AS_DEFINITION, address = head[2];
	} else if (role == RUBY_AS_DEFINITION) {
		if (!(walk->frame.address & 1))
			return;
		own->id = head[4] > RUBY_LAST_OPERATOR ? head[4] >> 4 : head[4];
		next = RUBY_POINTER_TO | RUBY_AS_ID_ARRAYS, address = walk->bias + ruby->symbols;
	} else if (role == RUBY_AS_ID_ARRAYS) { /* each has the strings and symbols of 512 IDs */
		next = RUBY_POINTER_TO | RUBY_AS_ID_ARRAY;
		address = (is_flag_set ? address + 16 : head[4]) + own->id / 512 * 8;
	} else if (role == RUBY_AS_ID_ARRAY) {
		next |= RUBY_POINTER_TO, address = head[4] + own->id % 512 * 16;
	} else if (role == RUBY_AS_TABLE) { /* 3.1: the instance variables of a class */
		own->values = head[6] + 24 * head[5];
		next = RUBY_AS_TABLE_ENTRY, address = head[6], size = 24;
	} else if (role == RUBY_AS_TABLE_ENTRY) {
		if (address >= own->values)
			return;
		if (head[1] == own->id)
			address = head[2];
		else
			next = role, address += 24, size = 24;
	} else if (role == RUBY_AS_SHAPE) { /* 3.2: each has the index of one variable */
		if (!head[1])
			return;
		if (head[1] == own->id)
			next |= RUBY_POINTER_TO, address = own->values + 8 * (u32)(head[2] - 1);
		else
			next = role, address = own->shapes + 32 * (head[3] >> 32), size = 32;
	} else if (type == RUBY_STRING) {
		next = RUBY_AS_BYTES, size = head[2];
		address = is_flag_set ? head[3] : address + ruby->embedded_text;
		if (!is_flag_set && ruby->embedded_text == 16)
			size = head[0] >> 14 & 31;
	} else if (type == RUBY_ARRAY) {
		next = RUBY_AS_PATHS, address = is_flag_set ? address + 16 : head[4], size = 16;
	} else if (type == RUBY_CLASS || type == RUBY_MODULE) {
		return ruby_push_class(walk, own, address);
	} else {
		return;
	}
	ruby_push(own, next, address, size);
}

INLINE u64 *sent_hash_entry(u64 hash);

/* Has runtimes.h call ruby_copy_code again for this code: now, or else in the next sample. */
INLINE void ruby_copy_again(struct walk *walk, int is_now)
{
	u64 *sent = sent_hash_entry(walk->frame.hash);

	if (sent)
		*sent = 0;
	if (is_now)
		walk->next_listed -= sizeof(walk->frame);
}

/* A name takes 20 objects or more. Each call copies one, so the verifier checks only one copy. */
INLINE void ruby_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
	struct ruby_walk *own = (void *)walk->own;

	if (!own->pending_count) {
		own->copies_left = RUBY_MAX_COPIES;
		own->has_missed = 0;
		ruby_push(own, RUBY_AS_METHOD, frame->address & ~1ULL, RUBY_OBJECT_BYTES);
		if (frame->code != (frame->address & ~1ULL))
			ruby_push(own, RUBY_AS_BODY, frame->code, RUBY_BODY_BYTES);
		return ruby_copy_again(walk, 1);
	}

	struct ruby_copy *copy = &own->pending[--own->pending_count % RUBY_PENDING];
	u64 address = copy->address, size = copy->role & RUBY_POINTER_TO ? 8 : copy->size;

	copy_object(slot, address, size);

	u32 role = *(volatile u32 *)&copy->role;

	if (role != RUBY_AS_BYTES && address >= PAGE_BYTES) {
		if (!read_head(walk, address, size))
			own->has_missed = 1; /* compaction has protected its page */
		else if (role & RUBY_POINTER_TO)
			ruby_push(own, role ^ RUBY_POINTER_TO, walk->head[0], copy->size);
		else
			ruby_follow(walk, own, address, role);
	}
	if (!--FRESH(own->copies_left))
		own->pending_count = 0;
	if (FRESH(own->pending_count) | FRESH(own->has_missed))
		ruby_copy_again(walk, own->pending_count != 0);
}
