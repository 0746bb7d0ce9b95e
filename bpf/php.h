/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Lists PHP's frames. ebpfprof/runtimes/php/blocked_threads.py does the same for blocked threads.
 *
 * A frame's code is its zend_function, and its position is its line. The hash covers only names,
 * because each request, and each closure, can have the same function at another address.
 */
#pragma once

struct php_layout {
	u64 current_frame; /* the link address of executor_globals.current_execute_data */
	u32 function_file; /* the first and the last line follow it */
	u32 generator_frame, generator_parent, generator_child;
};

struct php_walk {
	u64 has_started, has_listed, needs_entry, frame;
	u64 generator; /* of the last frame that was listed */
	u64 cursor; /* of the search for the generator that delegates to it */
};

struct php_frame {
	u64 instruction, call, generator, function, object, call_info, previous;
};

struct php_function {
	u8 type, unused[7];
	u64 name, scope, prototype, argument_counts, arguments;
};

struct php_source {
	u64 file;
	u32 first_line, last_line;
};

struct php_string {
	u64 header, hash, length;
};

#define PHP_INTERNAL_FUNCTION 1
#define PHP_IS_OBJECT 8
#define PHP_CALL_TOP (1 << 17) /* native code has called the function */
#define PHP_CLASS_NAME 8
#define PHP_INSTRUCTION_LINE 24

/*
 * With GCC, the interpreter keeps the frame in this register and the instruction in the next. It
 * stores the instruction only for calls.
 */
#ifdef EM_X86_64
#define PHP_FRAME_REGISTER 14
#else
#define PHP_FRAME_REGISTER 27 /* arm64 */
#endif

INLINE const struct php_layout *php_layout(const struct walk *walk)
{
	return (const void *)walk->file.layout;
}

INLINE void php_hash_string(struct walk *walk, u64 address)
{
	struct php_string string;

	if (!address)
		return;
	read_user(&string, sizeof(string), address);
	if (!string.hash) /* as in the file name of eval'd code */
		string.hash = hash_end_of_text(walk, address + sizeof(string), string.length);
	FRESH(walk->frame.hash) = mix(walk->frame.hash, string.hash + string.length);
}

/* 0 if it is outside the function: a new frame's instruction is left over from an older frame. */
INLINE u32 php_line(u64 instruction, const struct php_source *source)
{
	u32 line = read_user_word(instruction + PHP_INSTRUCTION_LINE);

	return line - source->first_line <= source->last_line - source->first_line ? line : 0;
}

/*
 * A placeholder frame stands for the generators that wait in `yield from`. Returns the one that
 * delegates to the generator last listed, or 0 if the search must go on.
 */
INLINE u64 php_next_generator(const struct php_layout *layout, struct php_walk *php, u64 outermost)
{
	u64 cursor = php->cursor ?: outermost;
	u32 children = read_user_word(php->generator + layout->generator_parent + 8);

	if (children == 1 && !php->cursor)
		cursor = read_user_word(php->generator + layout->generator_child);
	php->cursor = read_user_word(cursor + layout->generator_parent);
	if (php->cursor == php->generator) {
		php->cursor = 0;
		return cursor;
	}
	if (!php->cursor)
		php->generator = 0;
	return 0;
}

INLINE enum step php_step(struct slot *slot, struct walk *walk)
{
	const struct php_layout *layout = php_layout(walk);
	struct php_walk *php = (void *)walk->own;
	struct php_frame *frame = (void *)&walk->own[8];
	struct php_function *function = (void *)&walk->own[16];
	struct php_source *source = (void *)&walk->own[22];

	if (!php->has_started) {
		php->has_started = 1;
		php->frame = read_user_word(walk->bias + layout->current_frame);
	}

	u64 address = php->frame;

	if (address && read_user(frame, sizeof(*frame), address))
		return STEP_FAILED;
	if (!address || frame->function) {
		if (php->needs_entry) {
			php->needs_entry = 0;
			return list_entry_frame(walk, 0);
		}
		if (!address)
			return STEP_DONE;
		php->frame = frame->previous;
	} else if ((u8)frame->call_info != PHP_IS_OBJECT || !php->generator || php->generator == frame->object) {
		php->frame = frame->previous;
		return STEP_AGAIN;
	} else {
		u64 generator = php_next_generator(layout, php, frame->object);

		if (!generator)
			return php->generator ? STEP_AGAIN : STEP_FAILED;
		address = read_user_word(generator + layout->generator_frame);
		if (read_user(frame, sizeof(*frame), address))
			return STEP_FAILED;
	}

	if (read_user(function, sizeof(*function), frame->function))
		return STEP_FAILED;
	walk->frame.position = source->file = source->first_line = 0;
	if (function->type == PHP_INTERNAL_FUNCTION) {
		/* The bottom of a fiber. The frames beyond it belong to another machine stack. */
		if (!function->name)
			return function->arguments ? STEP_AGAIN : STEP_DONE;
	} else {
		const u64 *registers = slot->sample.registers;

		read_user(source, sizeof(*source), frame->function + layout->function_file);
		if (!source->first_line) /* made up, to give an attribute's constructor a caller */
			return STEP_AGAIN;
		if (!php->has_listed && registers[PHP_FRAME_REGISTER] == address)
			walk->frame.position = php_line(registers[PHP_FRAME_REGISTER + 1], source);
		if (!FRESH(walk->frame.position))
			walk->frame.position = php_line(frame->instruction, source);
		php->generator = frame->generator;
		php->needs_entry = frame->call_info & PHP_CALL_TOP;
	}
	php->has_listed = 1;
	FRESH(walk->frame.hash) = mix(walk->salt, source->first_line);
	php_hash_string(walk, function->name);
	php_hash_string(walk, source->file);
	php_hash_string(walk, function->scope ? read_user_word(function->scope + PHP_CLASS_NAME) : 0);
	return list_frame(walk, 0, frame->function, walk->frame.position, walk->frame.hash >> 4);
}

INLINE void php_copy_string(struct slot *slot, u64 address)
{
	u64 length = read_user_word(address + __builtin_offsetof(struct php_string, length));

	copy_object(slot, address, sizeof(struct php_string) + length);
}

INLINE void php_copy_code(struct slot *slot, struct walk *walk, const struct listed_frame *frame)
{
	struct php_function function;

	read_user(&function, sizeof(function), frame->code);
	copy_object(slot, frame->code, sizeof(function));
	php_copy_string(slot, function.name);
	copy_object(slot, function.scope, PHP_CLASS_NAME + 8);
	php_copy_string(slot, read_user_word(function.scope + PHP_CLASS_NAME));
	if (function.type != PHP_INTERNAL_FUNCTION) {
		u64 source = frame->code + php_layout(walk)->function_file;

		copy_object(slot, source, sizeof(struct php_source));
		php_copy_string(slot, read_user_word(source));
	}
}
