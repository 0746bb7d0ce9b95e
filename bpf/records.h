/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The records and constants that BPF and Python share. A test checks that Python agrees. */
#pragma once

#define MAX_REGISTERS 33
#define MAX_KERNEL_FRAMES 127
#define PAGE_BYTES 4096

/* The ELF machines of 32-bit code. */
#define EM_386 3
#define EM_ARM 40

/*
 * One record in the ring:
 *
 *   struct sample | kernel_frames addresses | section, its bytes | section, its bytes | ...
 */
struct sample {
	u64 time;
	u64 weight;
	u32 pid;
	u32 tid;
	char process_name[16];
	char thread_name[16];
	u16 arch; /* ELF machine of the user code, or 0 when there is no user stack */
	u16 flags;
	u32 kernel_frames;
	u64 initial_sp; /* where the kernel put SP when the program started */
	u64 copy_end;
	u64 cgroup; /* its id in the unified hierarchy, or 0 */
	u64 registers[MAX_REGISTERS]; /* in DWARF order */
};

#define SAMPLE_CUT 1 /* the stack may go on above copy_end */
#define SAMPLE_HINTED 2 /* copy_end came from the stack_tops map */

/* The header of a run of bytes that belongs to a sample. */
struct section {
	u64 address; /* where the bytes lay in the target, for SECTION_STACK and SECTION_MEMORY */
	u32 size;
	u32 tag;
};

/* Raw captures store the tags below 256, so these never change. A runtime takes the next free one. */
#define SECTION_HIDDEN_RETURNS 0
#define SECTION_PYTHON_FRAMES 1 /* only in raw captures; it has no salt */
#define SECTION_THREAD_POINTER 2 /* of a blocked thread; only Python makes it */
#define SECTION_GOROUTINE 3
#define SECTION_CPYTHON_FRAMES 4
#define SECTION_V8_FRAMES 5
#define SECTION_RUBY_FRAMES 6
#define SECTION_PHP_FRAMES 7
#define SECTION_PERL_FRAMES 8
#define SECTION_LUAJIT_FRAMES 9
#define SECTION_BEAM_FRAMES 10
#define SECTION_STACK 256 /* a readable run of the user stack */
#define SECTION_MEMORY 257 /* an object that the runtime's section before it refers to */

/* A return address that a uretprobe has replaced. */
struct hidden_return {
	u64 sp; /* at the function's entry */
	u64 address;
};

#define MAX_HIDDEN_RETURNS 64 /* the kernel's own limit */

/* All fields but the last are 0 while the thread runs no goroutine. */
struct goroutine {
	u64 address;
	u64 low, high; /* of its stack */
	u64 sp, pc, link; /* as it last saved them */
	u64 system_sp; /* where the thread goes on when it next leaves the goroutine's stack */
};

/*
 * Any record that is shorter than a sample is a probe event, which bytes may follow. The mode
 * defines what its fields mean. A sample of weight 0 gets its weight from its thread's probe events.
 */
struct probe_event {
	u64 time;
	u64 value;
	u32 pid;
	u32 tid;
	u32 kind;
	u32 detail;
	u64 token;
};

/* The key of stack_tops. */
struct stack_page {
	u64 pid;
	u64 page;
};

/*
 * A thread's frame whose inside no walk reads. It is recognized by either of two return addresses:
 * the one into it, or its own. Only their low 32 bits are compared.
 */
struct large_frame {
	u64 top;
	u32 inner_depth; /* of the return address, below the top */
	u32 own_depth;
	u32 inner_return;
	u32 own_return; /* 0 until BPF has read it, since Python's copy may have ended below it */
};

#define FRAME_MARGIN 512 /* copied at each end, for the saved registers */

/* For this page, stack_tops holds the offset from the thread pointer at which Go keeps its g. */
#define GO_THREAD_LOCAL_PAGE 0

/* One byte per pid, rewritten at each fork that gives out the pid, so none goes stale. */
#define PIDS_PER_BLOCK 4096
#define TARGET_SAMPLE 1
#define TARGET_CHILDREN 2
#define TARGET_AFTER_EXEC 4
#define TARGET_NEEDED 8 /* it has been sampled, so Python needs its sideband records */

/* Which processes are sampled. */
#define SCOPE_MARKED 0
#define SCOPE_CGROUP 1
#define SCOPE_ALL 2

/* The key of recent_programs. The name is used if the offsets that lead to the inode are unknown. */
struct program {
	u64 inode;
	char name[16];
	u64 cgroup;
};

/* The value of recent_programs. */
struct recent_program {
	u64 quiet_until; /* an earlier exec is not reported */
	u64 last_exec;
};

struct new_process {
	u32 pid;
	u16 has_moved_in; /* into the target cgroup; 0 for an exec */
	u16 is_frequent; /* the program has run just before */
	struct program program;
};

/* A target was moved to another cgroup, in any hierarchy. */
struct cgroup_move {
	u64 pid;
	u64 time;
};

/* One for each CPU, in cache lines of its own. 32-bit JITs have no atomic addition. */
struct counts {
	u64 taken;
	u64 lost;
	u64 hotplug_steps;
	u64 lost_events;
	/* Lost samples that did not fit into the map of losses. */
	u64 unattributed_samples;
	u64 unattributed_weight;
	/* Python sets these. */
	u64 epoch;
	u64 tick_weight; /* of each cpu-clock sample; 0 while sampling is off */
	u64 hotplug_since; /* the time of the first step since Python has set it to 0 */
	u64 padding[7];
};

/* Only one CPU writes to an entry, and none once Python has begun the next epoch. */
struct loss_key {
	u32 pid;
	u32 tid;
	char process_name[16];
	char thread_name[16];
	u64 cgroup;
	u32 cpu;
	u32 epoch;
};

struct loss {
	struct loss_key key;
	u64 samples;
	u64 weight;
	u64 first_time;
	u64 last_time;
};

struct state {
	/* Found by calibrate(). */
	u64 registers_distance;
	u64 pid_level;
	u64 pid_namespace;
	/* Found by peek(). */
	u64 task;
	u64 pid_and_tgid;
	u8 peeked[512];
};

#include "listing_records.h"

/* Each CPU builds its records in a slot of stack_limit + SLOT_OVERHEAD bytes. */
struct slot {
	u64 paced_until;
	u64 used;
	u64 next_page; /* of a stack that is copied page by page */
	u64 plan[62]; /* room for a struct plan, which BPF's own stack lacks */
	struct walk walk;
	struct sample sample;
};

#define MAX_STACK_LIMIT (2 << 20)
#define SLOT_OVERHEAD (6 * PAGE_BYTES + LIST_BYTES)

struct settings {
	u32 stack_limit;
	u32 ring_bytes;
	u32 pace_ns; /* 0 when the perf event keeps its own rate */
	u32 scope;
	u32 has_cgroups;
	u32 is_clock;
	u32 own[8]; /* each source file defines their meaning */
	/* Offsets in the running kernel's structures. */
	u32 task_flags;
	u32 task_stack;
	u32 task_mm;
	u32 task_pid;
	u32 task_tgid;
	u32 task_comm;
	u32 task_leader;
	u32 task_pid_struct;
	u32 task_thread_pointer; /* or 0 */
	u32 task_tid_address; /* or 0 */
	u32 task_alternate_stack; /* its size follows it */
	u32 task_iowait_bit; /* in bits, or 0 */
	u32 mm_end_code;
	u32 mm_start_stack;
	u32 mm_auxv;
	u32 mm_exe_file; /* or 0 */
	u32 file_inode;
	u32 pid_level;
	u32 pid_numbers;
	u32 task_uprobes; /* or 0 */
	u32 uprobes_returns;
	u32 return_sp;
	u32 return_address;
	u32 return_next;
};
