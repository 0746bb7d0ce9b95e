/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Each thread's time by state. It is exact, whichever of its waits get stacks. */
#pragma once

MAP(timesheets);
MAP(shared_period);

#define ONLY_IF_ABSENT 1

INLINE void *only_entry(void *map)
{
	u32 only = 0;

	return map_lookup(map, &only);
}

INLINE struct timesheet *timesheet_of(u64 task)
{
	return map_lookup(MAP_REF(timesheets), &task);
}

/* The clock stands still outside the period, and in a pause. Python ends that after skipping it. */
INLINE u64 time_in(const volatile struct period *period)
{
	u64 now = period->paused_at ?: monotonic_ns() - period->skipped;

	return now < period->end ? now : period->end;
}

INLINE u64 time_between(const struct period *period, u64 from, u64 to)
{
	if (from < period->start)
		from = period->start;
	return to > from ? to - from : 0;
}

INLINE void count_lost_event(void)
{
	struct counts *counted = own_counts();

	if (counted)
		counted->lost_notes++;
}

INLINE void read_sched_counts(struct sched_counts *counts, u64 task);

/* Keeps the one that the task has, if it has one. */
INLINE struct timesheet *open_timesheet(const struct state *state, struct period *period, u64 task,
					u32 doing)
{
	u64 now = time_in(period);

	if (u32_at(task + settings.task_flags) & PF_EXITING || (now && now == period->end))
		return timesheet_of(task);

	struct timesheet fresh = {.since = now, .state = doing, .mark = random_u32() % TURN};

	fresh.is_adopted = doing >= SLEEPING;
	read_sched_counts(&fresh.counts, task);
	fresh.totals.note.pid = process_id(state, task);
	fresh.totals.note.tid = thread_id(state, task);
	fresh.totals.note.kind = NOTE_TOTALS;
	fresh.totals.note.token = monotonic_ns();
	map_update(MAP_REF(timesheets), &task, &fresh, ONLY_IF_ABSENT);

	struct timesheet *sheet = timesheet_of(task);

	if (!sheet && (doing != RUNNING || !period->refused)) { /* it asks again at every switch */
		period->refused = 1;
		count_lost_event();
	}
	return sheet;
}

/* If the ring is full, the totals wait in the map under an odd key, which is no task's address. */
INLINE void close_timesheet(struct timesheet *sheet, struct period *period, u64 task)
{
	struct probe_event *note = &sheet->totals.note;

	note->time = monotonic_ns();
	if (!send(note, sizeof(sheet->totals))) {
		u64 key = (u64)note->tid << 32 | (u32)note->token | 1;

		sheet->state = CLOSED;
		if (map_update(MAP_REF(timesheets), &key, sheet, 0))
			count_lost_event();
		period->has_closed = 1;
	}
	map_delete(MAP_REF(timesheets), &task);
}

INLINE void end_run(struct timesheet *sheet, const struct period *period, u64 now)
{
	sheet->totals.spent[RUNNING] += time_between(period, sheet->since, now);
	sheet->since = now;
	sheet->woken = 0;
}

INLINE void add_wait(u64 *by_state, const struct wait *wait)
{
	int is_io = wait->note.detail == IO;

	by_state[IO] += is_io ? wait->blocked : 0;
	by_state[SLEEPING] += is_io ? 0 : wait->blocked;
	by_state[RUNNABLE] += wait->runnable;
}

/* No wake-up comes for a thread that never left the run queue, so its state need not be read. */
INLINE void end_wait(struct timesheet *sheet, const struct period *period, u64 now,
		     struct wait *wait)
{
	u64 ready = sheet->woken && sheet->state != RUNNABLE ? sheet->woken : sheet->since;

	wait->note.detail = sheet->state == IO ? IO : SLEEPING;
	wait->blocked = time_between(period, sheet->since, ready);
	wait->runnable = time_between(period, ready, now);
	wait->stands_for = 0;
	add_wait(sheet->totals.spent, wait);
	sheet->since = now;
	sheet->state = RUNNING;
	sheet->is_adopted = 0;
}

/* Makes a sample without stacks, which says whose time it is. */
INLINE void identify(struct sample *sample, const struct state *state, u64 task)
{
	u64 leader = word_at(task + settings.task_leader);

	sample->time = monotonic_ns();
	sample->pid = process_id(state, task);
	sample->tid = thread_id(state, task);
	read_kernel(sample->process_name, sizeof(sample->process_name), leader + settings.task_comm);
	read_kernel(sample->thread_name, sizeof(sample->thread_name), task + settings.task_comm);
}
