/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What Python tells a probe to do, and the notes that come back. With these, no program knows
 * a calling convention. A test holds ebpfprof/uprobes/specs.py to them.
 */
#pragma once

#define NO_REGISTER 0xffff
#define MAX_OPERANDS 12

/* base + index * scale + displacement, or the word there. Registers are offsets in pt_regs. */
struct operand {
	u16 base;
	u16 index;
	u8 scale;
	u8 is_memory;
	u8 is_string;
	u8 unused;
	int displacement;
};

/* A probe's cookie is its number, above the 32 bits of its recipe's index. */
struct recipe {
	u8 action;
	u8 word_size;
	u8 operand_count;
	u8 unused;
	struct operand entry_sp; /* SP as it was when the function was entered */
	struct operand operands[MAX_OPERANDS];
};

/* Actions of trace.c */
#define REPORT 0
#define REPORT_WITH_STACK 1
#define REPORT_WITH_CALLER 10 /* with its stack; the second operand is the return address */
#define REPORT_RETURN 11 /* at a return site; the first operand is its address */

/* Actions of heap.c */
#define ALLOCATE 2
#define ALLOCATE_UNSEEN 3 /* by a function whose returns have no probes */
#define MAP_MEMORY 4
#define RETURN 5
#define DETOUR 6 /* a tail call that we cannot follow */
#define ABANDON 7 /* an exception or a longjmp */
#define FREE 8
#define UNMAP 9

/* The operands of the first three, in this order. */
#define CALLER 0
#define SIZE 1
#define COUNT 2
#define OLD_BLOCK 3
#define RESULT_ADDRESS 4 /* where the block's address is put, if it is not returned */
#define OLD_SIZE 4
#define PROTECTION 5
#define MAP_FLAGS 6
#define FIXED_ADDRESS 7

/* Notes of trace.c */
#define NOTE_HIT 1 /* detail: the probe; value: entry_sp; token: losses so far; the operands */
#define NOTE_HIT_WITH_STACK 2
#define NOTE_STRING 3 /* of the next hit. detail: the operand; the bytes, unless unreadable */

#define MAX_STRING_BYTES 256

/* Notes of heap.c */
#define NOTE_ASKED 4 /* value: bytes; token: the bytes that it stands for; detail: ASKED_ flags */
#define NOTE_RETURNED 5 /* value: the block, or 0 for failure; detail: whether it is tracked */
#define NOTE_LEFT 6 /* the allocation went where we could not follow */
#define NOTE_FREED 7 /* value: the block */
#define NOTE_RESIZING 8 /* value: a block that is freed, unless the allocation fails */
#define NOTE_UNMAPPED 9 /* value: the start; token: the size */
#define NOTE_FREES_MISSED 10 /* made by Python. value: until when */

#define ASKED_WITH_STACK 1
#define ASKED_FOR_MAPPING 2
#define ASKED_TO_RESIZE_OLDER 4 /* a block that was not seen to be allocated */
