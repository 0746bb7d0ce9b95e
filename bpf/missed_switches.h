/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * A thread's wake-up and switch-in are reported while another task is current, and some kernels
 * leave out the events of certain tasks. The scheduler's own counts show what was missed.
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
INLINE int has_missed_wakeup(const struct timesheet *sheet)
{
	return (TASK_RUN_DELAY || (TASK_SWITCHES && !sheet->is_adopted)) &&
	       sheet->state >= SLEEPING && !sheet->woken;
}

INLINE u64 earlier_by(u64 time, u64 length, u64 earliest)
{
	return time > earliest + length ? time - length : earliest;
}

/* When the thread got the CPU. Without its run time, this is an estimate. */
INLINE u64 time_of_switch_in(const struct timesheet *sheet, const struct sched_counts *counts,
			     u64 now)
{
	if (TASK_SWITCHES)
		return earlier_by(now, counts->run_time - sheet->counts.run_time, sheet->since);
	if (sheet->woken)
		return sheet->woken;
	return sheet->is_adopted ? sheet->since : now;
}

/*
 * Brings up to date the timesheet of a thread that is on a CPU. `is_leaving` is 1 if `counts`
 * include a switch-out that is under way. Returns whether this has ended one wait, and no more.
 */
INLINE int catch_up(struct timesheet *sheet, struct period *period, u64 now,
		    const struct sched_counts *counts, u32 is_leaving, struct wait *wait)
{
	u32 unseen = TASK_SWITCHES ? counts->switches - sheet->counts.switches - is_leaving : 0;
	int was_off_cpu = sheet->state != RUNNING;

	if (!was_off_cpu && !unseen)
		return 0;
	if (!sheet->is_adopted && now > period->start && now < period->end) {
		if (TASK_SWITCHES)
			period->repaired++;
		else
			count_lost_event();
	}

	u64 arrived = time_of_switch_in(sheet, counts, now);

	if (unseen || sheet->woken < sheet->since || sheet->woken > arrived)
		sheet->woken = earlier_by(arrived, counts->run_delay - sheet->counts.run_delay, sheet->since);
	end_wait(sheet, period, arrived, wait);
	if (unseen) /* the stack is that of the first wait alone */
		sheet->sampled = 0;
	return !unseen;
}
