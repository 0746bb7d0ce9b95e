/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Lists Perl's frames from its context stacks. ebpfprof/runtimes/perl/contexts.py does the same for
 * blocked threads.
 *
 * A frame's code is a CV or one of the two numbers below, and its address is that of its file's
 * name. Its position is its line, with the length of that name in the upper half.
 */
#pragma once

#define PERL_TOP_LEVEL 1
#define PERL_SORT_BLOCK 2

struct perl_layout {
	u64 first_interpreter; /* the link address of PL_curinterp, or 0 in a build without threads */
	u64 statement, stack_info; /* PL_curcop and PL_curstackinfo: offsets, or else link addresses */
	u64 context_bytes;
	u64 stash_aux; /* in a hash's body, or 0 if it follows the buckets */
};

struct perl_walk {
	u64 has_started, searched;
	u64 stack_info, contexts, contexts_left;
	u64 statement; /* that the next frame is running */
	u64 is_entry_due, is_at_top;
};

/* Offsets that all versions share. */
#define SV_TYPE 12
#define SI_CONTEXTS 8
#define SI_PREVIOUS 16
#define SI_LAST_INDEX 32
#define CX_OLD_STATEMENT 16
#define CX_RETURN_OP 48
#define CX_SUB 72
#define COP_LINE 36
#define COP_FILE 48
#define CV_STASH 32
#define CV_START 40
#define CV_NAME 56
#define CV_FILE 64
#define CV_FLAGS 88 /* in the upper half of this word */
#define GV_NAME 32
#define GV_STASH 40
#define HV_BUCKETS 16
#define HV_MAX 24
#define AUX_NAME_COUNT 24 /* in the upper half of this word */
#define HEK_TEXT 8

#define SV_ARRAY 11
#define SV_SUB 13
#define CX_NULL 0
#define CX_SUB_TYPE 9
#define CX_FORMAT_TYPE 10
#define CX_EVAL_TYPE 11
#define CX_IS_BLOCK 0xc0 /* eval {} or try {} */
#define CV_IS_NAMED 0x8000

/* The C library keeps a thread's keys and variables this close to its thread pointer. */
#define PERL_SEARCH_BELOW 2048
#define PERL_SEARCH_BYTES 3072
#define PERL_FIRST_PAUSE_NS 10000

INLINE const struct perl_layout *perl_layout(const struct walk *walk)
{
	return (const void *)walk->file.layout;
}

/* `slot` is null, or else gets a copy of the word. */
INLINE u64 perl_word(struct slot *slot, u64 address)
{
	if (slot)
		copy_object(slot, address, 8);
	return read_user_word(address);
}

/* Returns the key's hash and length. */
INLINE u64 perl_key(struct slot *slot, u64 key)
{
	u64 head = read_user_word(key);

	if (slot)
		copy_object(slot, key, HEK_TEXT + (head >> 32));
	return head;
}

/* Follows the pointers that name a sub, and returns a hash of what it has found. */
INLINE u64 perl_sub_name(struct slot *slot, struct walk *walk, u64 sub)
{
	u64 body = perl_word(slot, sub), *own = walk->head + 32;

	if (slot)
		copy_object(slot, body, CV_FLAGS + 8);
	read_head(walk, body, CV_FLAGS + 8);
	own[0] = head_word(walk, CV_NAME);
	own[1] = head_word(walk, CV_STASH);
	if (!(head_word(walk, CV_FLAGS) >> 32 & CV_IS_NAMED)) {
		u64 glob = perl_word(slot, own[0]);

		if (slot)
			copy_object(slot, glob + GV_NAME, 16);
		read_user(own, 16, glob + GV_NAME);
	}

	u64 aux = perl_word(slot, FRESH(own[1]));

	if (perl_layout(walk)->stash_aux)
		aux += perl_layout(walk)->stash_aux;
	else
		aux = perl_word(slot, own[1] + HV_BUCKETS) + 8 * perl_word(slot, aux + HV_MAX) + 8;
	if (slot)
		copy_object(slot, aux, AUX_NAME_COUNT + 8);
	read_user(own + 1, AUX_NAME_COUNT + 8, aux);
	if (own[1 + AUX_NAME_COUNT / 8] >> 32)
		own[1] = perl_word(slot, own[1]);

	u64 hash = mix(perl_key(slot, FRESH(own[0])), 0);

	hash = mix(hash ^ hash >> 32, perl_key(slot, FRESH(own[1])));
	return mix(hash, (u32)perl_word(slot, head_word(walk, CV_START) + COP_LINE));
}

INLINE void perl_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
	copy_object(slot, frame->address, frame->position >> 32);
	if (frame->code > PERL_SORT_BLOCK)
		perl_sub_name(slot, walk, frame->code);
}

/* An interpreter's PL_curstack comes just before PL_curstackinfo, and is the array of that. */
INLINE int perl_start(struct walk *walk, struct perl_walk *own, u64 interpreter)
{
	const struct perl_layout *perl = perl_layout(walk);
	u64 stack_info = read_user_word(interpreter + perl->stack_info), stack = read_user_word(stack_info);

	if ((u8)read_user_word(stack + SV_TYPE) != SV_ARRAY)
		return 0;
	if (perl->first_interpreter && stack != read_user_word(interpreter + perl->stack_info - 8))
		return 0;
	own->statement = read_user_word(interpreter + perl->statement);
	own->stack_info = stack_info;
	return own->has_started = 1;
}

/* Tries one word near the thread pointer: first the one that was found last, and then each. */
INLINE enum step perl_find_interpreter(struct slot *slot, struct walk *walk, struct perl_walk *own)
{
	const struct perl_layout *perl = perl_layout(walk);
	u32 key = thread_key(slot, walk);
	const struct known_thread *known = map_lookup(MAP_REF(thread_states), &key);
	u64 now = slot->sample.time, first = walk->bias + perl->first_interpreter;
	struct known_thread found = {walk->thread_pointer - PERL_SEARCH_BELOW + own->searched};

	if (!own->searched && known) {
		found.state = known->state;
		if (now < known->next_search)
			own->searched = PERL_SEARCH_BYTES;
	}
	if (own->searched >= PERL_SEARCH_BYTES) /* musl keeps its keys elsewhere */
		found.state = slot->sample.tid == slot->sample.pid ? first : 0;
	if (!perl->first_interpreter)
		own->searched = PERL_SEARCH_BYTES;

	int is_found = perl_start(walk, own, perl->first_interpreter ? read_user_word(found.state) : walk->bias);
	int is_last = FRESH(own->searched) >= PERL_SEARCH_BYTES;

	/* A new thread gets its interpreter soon, so the pause starts short. `state` keeps its length. */
	if (is_last) {
		found.state = known && known->next_search ? 2 * known->state : PERL_FIRST_PAUSE_NS;
		if (found.state > SEARCH_PAUSE_NS)
			found.state = SEARCH_PAUSE_NS;
		found.next_search = now + found.state;
	}
	if (is_last ? !known || now >= known->next_search : is_found && own->searched)
		map_update(MAP_REF(thread_states), &key, &found, 0);
	own->searched += 8;
	return is_found || !is_last ? STEP_AGAIN : STEP_DONE;
}

INLINE enum step perl_list(struct walk *walk, struct perl_walk *own, u64 code, u64 old_statement)
{
	u64 hash = mix(walk->salt, code), statement = own->statement;
	u64 file = read_user_word(statement + COP_FILE), line = (u32)read_user_word(statement + COP_LINE);

	if (!perl_layout(walk)->first_interpreter) /* a glob, whose name is "_<" and the file's */
		file = read_user_word(read_user_word(file) + GV_NAME) + HEK_TEXT + 2;
	if (code > PERL_SORT_BLOCK) {
		hash += perl_sub_name(0, walk, code);
		if (statement == old_statement) { /* until its first statement, a sub has its caller's */
			file = head_word(walk, CV_FILE);
			line = 0;
		}
	}

	u64 length = read_user_string(walk->head, sizeof(walk->head), file) - 1;

	if (length >= sizeof(walk->head))
		length = 0;
	own->statement = old_statement;
	hash = mix(mix(hash ^ hash >> 32, length), hash_end_of_text(walk, file, length));
	return list_frame(walk, file, code, length << 32 | line, hash >> 4);
}

INLINE enum step perl_step(struct slot *slot, struct walk *walk)
{
	const struct perl_layout *perl = perl_layout(walk);
	struct perl_walk *own = (void *)walk->own;
	u64 code = PERL_TOP_LEVEL, old_statement = 0;

	if (!own->has_started)
		return perl_find_interpreter(slot, walk, own);
	if (own->is_entry_due) {
		own->is_entry_due = 0;
		return list_entry_frame(walk, 0);
	}
	if (own->is_at_top)
		return STEP_DONE;
	if (own->contexts_left) {
		if (!read_head(walk, own->contexts + --own->contexts_left * perl->context_bytes, CX_SUB + 8))
			return STEP_FAILED;

		u8 flags = head_word(walk, 0), type = flags & 15;

		old_statement = head_word(walk, CX_OLD_STATEMENT);
		if (type == CX_SUB_TYPE || type == CX_FORMAT_TYPE) {
			code = head_word(walk, CX_SUB);
			if (((u8)read_user_word(code + SV_TYPE) - SV_SUB) >> 1) /* a format is the next */
				return STEP_FAILED;
		} else if (type == CX_NULL) {
			code = PERL_SORT_BLOCK;
		} else if (type != CX_EVAL_TYPE || flags & CX_IS_BLOCK) {
			return STEP_AGAIN;
		}
		if (old_statement < PAGE_BYTES) /* it is being filled in, or its size has changed */
			return STEP_FAILED;
		own->is_entry_due = type == CX_NULL || !head_word(walk, CX_RETURN_OP);
	} else if (own->stack_info) {
		if (!read_head(walk, own->stack_info, SI_LAST_INDEX + 8))
			return STEP_FAILED;
		own->contexts = head_word(walk, SI_CONTEXTS);
		own->contexts_left = (u32)(head_word(walk, SI_LAST_INDEX) + 1);
		own->stack_info = head_word(walk, SI_PREVIOUS);
		return STEP_AGAIN;
	} else {
		own->is_at_top = 1;
	}
	return perl_list(walk, own, code, old_statement);
}
