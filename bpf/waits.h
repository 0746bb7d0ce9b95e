/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What switches.c shares with Python. A test compares it with ebpfprof/modes/waits/records.py. */
#pragma once

#define RUNNING 0
#define RUNNABLE 1
#define SLEEPING 2
#define IO 3
#define STATES 4
#define CLOSED 4 /* the thread has exited, and its totals did not fit in the ring */

#define EVENT_WAIT 1
#define EVENT_TOTALS 2

/* A wait has ended. `token` is the time of its sample, and `detail` how it was blocked. */
struct wait {
	struct probe_event event;
	u64 blocked;
	u64 runnable;
	u64 weight; /* the time in brief waits that it represents; 0 if only itself */
};

/* The final times of a thread. `token` is when BPF began to follow it. */
struct totals {
	struct probe_event event;
	u64 spent[STATES];
	u64 brief[STATES]; /* the part that was left to sampling */
};

/* A stratum is one threshold of time in a thread's brief waits. It has this many steps. */
#define STRATUM_STEPS (1 << 24)

/* What the scheduler has counted for a thread. */
struct sched_counts {
	u64 run_time;
	u64 run_delay;
	u32 switches;
	u32 voluntary;
};

/* One for each thread that is followed, by the address of its task. */
struct thread_times {
	struct totals totals;
	u64 since; /* its last switch, in or out */
	u64 woken; /* or 0 */
	u64 sampled; /* the time of the sample that was taken as it left the CPU, or 0 */
	u32 state; /* as of `since` */
	u32 progress; /* through the current stratum */
	u32 mark; /* the step of that stratum that is sampled */
	u16 has_stack;
	u16 is_adopted; /* it has not been seen on a CPU yet, so `state` is a guess */
	struct sched_counts counts; /* as of its last switch-out */
};

/* Time counts only between the first two, which are 0 before the start. */
struct wait_control {
	u64 start;
	u64 end;
	u64 refused; /* nonzero once a thread has not fitted in the map */
	u64 interval; /* between one CPU's stacks; Python may change it at any time */
	u64 doubling_shift; /* 32-bit JITs cannot divide */
	u64 skipped; /* the length of all pauses, by which our clock is behind */
	u64 paused_at; /* on our clock, or 0 */
	u64 repaired; /* switches and wake-ups that were not reported */
	u64 has_closed; /* there are CLOSED entries for Python to fetch */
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
struct cpu_state {
	u64 paced_until;
	u64 resuming; /* the task that is resuming, if its stack is wanted */
	u64 registers_digest;
	u64 switched_to; /* by the last switch that was reported */
	struct wait wait;
	struct wait late_wait; /* one whose end was noticed too late to take its stack */
};

/* What can be read of a blocked thread from outside. */
struct blocked_thread {
	u64 stack_pointer;
	u64 thread_pointer;
	struct sample sample;
};
