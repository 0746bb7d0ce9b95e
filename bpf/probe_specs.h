/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What each probe does and reads, and the probe events that it sends. Python fills in the specs, so
 * BPF knows no calling convention. A test compares this file with ebpfprof/uprobes/specs.py.
 */
#pragma once

#define NO_REGISTER 0xffff
#define MAX_FETCH_ARGS 12

/* base + index * scale + displacement, or the word there. Registers are offsets in pt_regs. */
struct fetch_arg {
	u16 base;
	u16 index;
	u8 scale;
	u8 is_memory;
	u8 is_string;
	u8 unused;
	int displacement;
};

/* A probe's cookie is its number << 32 | the index of its spec. */
struct probe_spec {
	u8 action;
	u8 word_size;
	u8 arg_count;
	u8 unused;
	struct fetch_arg entry_sp; /* SP as it was when the function was entered */
	struct fetch_arg args[MAX_FETCH_ARGS];
};

/* Actions of trace.c */
#define REPORT 0
#define REPORT_WITH_STACK 1
#define REPORT_WITH_CALLER 10 /* with its stack; the second arg is the return address */
#define REPORT_RETURN 11 /* at a return site; the first arg is its address */

/* Actions of heap.c */
#define ALLOCATE 2
#define ALLOCATE_ENTRY_ONLY 3 /* by a function whose returns have no probes */
#define MAP_MEMORY 4
#define RETURN 5
#define UNKNOWN_TAIL_CALL 6 /* a tail call that we cannot follow */
#define ABANDON 7 /* an exception or a longjmp */
#define FREE 8
#define UNMAP 9

/* The arguments of the first three actions, in this order. */
#define CALLER 0
#define SIZE 1
#define COUNT 2
#define OLD_BLOCK 3
#define RESULT_ADDRESS 4 /* where the block's address is put, if it is not returned */
#define OLD_SIZE 4
#define PROTECTION 5
#define MAP_FLAGS 6
#define FIXED_ADDRESS 7

/* Events of trace.c */
#define EVENT_HIT 1 /* detail: the probe; value: entry_sp; token: losses so far; the args */
#define EVENT_HIT_WITH_STACK 2
#define EVENT_STRING 3 /* of the next hit. detail: the arg; the bytes, unless unreadable */

#define MAX_STRING_BYTES 256

/* Events of heap.c */
#define EVENT_ALLOC 4 /* value: bytes; token: the weight; detail: ALLOC_ flags */
#define EVENT_ALLOC_RETURN 5 /* value: the block, or 0 for failure; detail: whether it is tracked */
#define EVENT_ALLOC_ABANDONED 6 /* the allocation's result cannot be seen */
#define EVENT_FREE 7 /* value: the block */
#define EVENT_REALLOC 8 /* value: a block that is freed, unless the allocation fails */
#define EVENT_UNMAP 9 /* value: the start; token: the size */
#define EVENT_FREES_MISSED 10 /* made by Python. value: until when */

#define ALLOC_WITH_STACK 1
#define ALLOC_IS_MAPPING 2
#define ALLOC_RESIZES_OLDER 4 /* a block that was not seen to be allocated */
