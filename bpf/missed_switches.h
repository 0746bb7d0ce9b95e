/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * A thread's wake-up and switch-in are reported while another task is current, and some kernels
 * omit the events of certain tasks. The scheduler's own counts show what was missed.
 */
#pragma once

/* Offsets in a task, or 0 if they are not known. */
#define TASK_SWITCHES settings.own[0] /* the voluntary ones; the involuntary ones follow */
#define TASK_RUN_TIME settings.own[1]
#define TASK_RUN_DELAY settings.own[2]

INLINE void read_sched_counts(struct sched_counts *counts, u64 task)
{
	kernel_word switches[2] = {};

	if (TASK_SWITCHES) {
		read_kernel(switches, sizeof(switches), task + TASK_SWITCHES);
		read_kernel(&counts->run_time, sizeof(u64), task + TASK_RUN_TIME);
	}
	if (TASK_RUN_DELAY)
		read_kernel(&counts->run_delay, sizeof(u64), task + TASK_RUN_DELAY);
	counts->voluntary = switches[0];
	counts->switches = switches[0] + switches[1];
}

/* Without the counts, a thread that has yielded looks the same. */
INLINE int has_missed_wakeup(const struct thread_times *thread)
{
	return (TASK_RUN_DELAY || (TASK_SWITCHES && !thread->is_adopted)) &&
	       thread->state >= SLEEPING && !thread->woken;
}

INLINE u64 earlier_by(u64 time, u64 length, u64 earliest)
{
	return time > earliest + length ? time - length : earliest;
}

/* When the thread got the CPU. Without its run time, this is an estimate. */
INLINE u64 time_of_switch_in(const struct thread_times *thread, const struct sched_counts *counts,
			     u64 now)
{
	if (TASK_SWITCHES)
		return earlier_by(now, counts->run_time - thread->counts.run_time, thread->since);
	if (thread->woken)
		return thread->woken;
	return thread->is_adopted ? thread->since : now;
}

/*
 * Repairs the times of a thread that is on a CPU. `is_leaving` is 1 if `counts` include a
 * switch-out that is under way. Returns whether exactly one wait has ended.
 */
INLINE int repair_times(struct thread_times *thread, struct wait_control *control, u64 now,
			const struct sched_counts *counts, u32 is_leaving, struct wait *wait)
{
	u32 unseen = TASK_SWITCHES ? counts->switches - thread->counts.switches - is_leaving : 0;
	int was_off_cpu = thread->state != RUNNING;

	if (!was_off_cpu && !unseen)
		return 0;
	if (!thread->is_adopted && now > control->start && now < control->end) {
		if (TASK_SWITCHES)
			control->repaired++;
		else
			count_lost_event();
	}

	u64 arrived = time_of_switch_in(thread, counts, now);

	if (unseen || thread->woken < thread->since || thread->woken > arrived)
		thread->woken = earlier_by(arrived, counts->run_delay - thread->counts.run_delay,
					   thread->since);
	end_wait(thread, control, arrived, wait);
	if (unseen) /* the stack is that of the first wait alone */
		thread->sampled = 0;
	return !unseen;
}
