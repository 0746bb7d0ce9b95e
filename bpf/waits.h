/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What switches.c shares with Python. A test holds ebpfprof/modes/waits/records.py to it. */
#pragma once

#define RUNNING 0
#define RUNNABLE 1
#define SLEEPING 2
#define IO 3
#define STATES 4
#define CLOSED 4 /* the state of a timesheet that found the ring full */

#define NOTE_WAIT 1
#define NOTE_TOTALS 2

/* A wait has ended. `token` is the time of its sample, and `detail` how it was blocked. */
struct wait {
	struct probe_event note;
	u64 blocked;
	u64 runnable;
	u64 stands_for; /* so much time in brief waits; 0 if it stands for itself alone */
};

/* A thread is followed no further. `token` is when that began. */
struct totals {
	struct probe_event note;
	u64 spent[STATES];
	u64 brief[STATES]; /* the part that was left to sampling */
};

/* A turn is a threshold's worth of a thread's brief waits, in this many steps. */
#define TURN (1 << 24)

/* What the scheduler has counted for a thread. */
struct sched_counts {
	u64 run_time;
	u64 run_delay;
	u32 switches;
	u32 voluntary;
};

/* One for each thread that is followed, by the address of its task. */
struct timesheet {
	struct totals totals;
	u64 since; /* its last switch, in or out */
	u64 woken; /* or 0 */
	u64 sampled; /* the time of the sample that was taken as it left the CPU, or 0 */
	u32 state; /* as of `since` */
	u32 progress; /* through the current turn */
	u32 mark; /* the point of that turn that is sampled */
	u16 has_stack;
	u16 is_adopted; /* it has not been seen on a CPU yet, so `state` is a guess */
	struct sched_counts counts; /* as of its last switch-out */
};

/* Time counts only between the first two, which are 0 before the start. */
struct period {
	u64 start;
	u64 end;
	u64 refused; /* nonzero once a thread has found no room for its timesheet */
	u64 interval; /* between one CPU's stacks; Python may change it at any time */
	u64 doubling_shift; /* 32-bit JITs cannot divide */
	u64 skipped; /* the length of all pauses, by which our clock is behind */
	u64 paused_at; /* on our clock, or 0 */
	u64 repaired; /* switches and wake-ups that were not reported */
	u64 has_closed; /* there are closed timesheets for Python to fetch */
};

/* A process has changed its cgroup. */
struct move {
	u64 time;
	u64 pid;
};

struct iowait_flag {
	u32 offset;
	u32 mask; /* 0 if it is not known */
};

#define PERSONALITY_MARKER 0x5001a500

/* One for each CPU. */
struct desk {
	u64 paced_until;
	u64 owed_to; /* the task that is resuming, if its stack is wanted */
	u64 registers_digest;
	u64 switched_to; /* by the last switch that was reported */
	struct wait wait;
	struct wait late_wait; /* one whose end was noticed too late to take its stack */
};

/* What can be learned of a blocked thread without being in it. */
struct sleeper {
	u64 stack_pointer;
	u64 thread_top;
	struct sample sample;
};
