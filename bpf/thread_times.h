/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Each thread's time by state. It is exact, whichever of its waits get stacks. */
#pragma once

MAP(thread_times);
MAP(wait_control);

#define ONLY_IF_ABSENT 1

INLINE void *only_entry(void *map)
{
	u32 only = 0;

	return map_lookup(map, &only);
}

INLINE struct thread_times *times_of(u64 task)
{
	return map_lookup(MAP_REF(thread_times), &task);
}

/* The clock stops at the end and in a pause. Python sets `skipped` before it ends a pause. */
INLINE u64 current_time(const volatile struct wait_control *control)
{
	u64 now = control->paused_at ?: monotonic_ns() - control->skipped;

	return now < control->end ? now : control->end;
}

INLINE u64 time_between(const struct wait_control *control, u64 from, u64 to)
{
	if (from < control->start)
		from = control->start;
	return to > from ? to - from : 0;
}

INLINE void count_lost_event(void)
{
	struct counts *counted = own_counts();

	if (counted)
		counted->lost_events++;
}

INLINE void read_sched_counts(struct sched_counts *counts, u64 task);

/* Starts following a thread, unless it is followed already. */
INLINE struct thread_times *start_thread_times(const struct state *state,
					       struct wait_control *control, u64 task,
					       u32 initial_state)
{
	u64 now = current_time(control);

	if (u32_at(task + settings.task_flags) & PF_EXITING || (now && now == control->end))
		return times_of(task);

	struct thread_times fresh = {.since = now, .state = initial_state};

	fresh.mark = random_u32() % STRATUM_STEPS;
	fresh.is_adopted = initial_state >= SLEEPING;
	read_sched_counts(&fresh.counts, task);
	fresh.totals.event.pid = process_id(state, task);
	fresh.totals.event.tid = thread_id(state, task);
	fresh.totals.event.kind = EVENT_TOTALS;
	fresh.totals.event.token = monotonic_ns();
	map_update(MAP_REF(thread_times), &task, &fresh, ONLY_IF_ABSENT);

	struct thread_times *thread = times_of(task);

	/* a running thread is tried again at every switch */
	if (!thread && (initial_state != RUNNING || !control->refused)) {
		control->refused = 1;
		count_lost_event();
	}
	return thread;
}

/* If the ring is full, the totals wait in the map under an odd key, which is no task's address. */
INLINE void end_thread_times(struct thread_times *thread, struct wait_control *control, u64 task)
{
	struct probe_event *event = &thread->totals.event;

	event->time = monotonic_ns();
	if (!send(event, sizeof(thread->totals))) {
		u64 key = (u64)event->tid << 32 | (u32)event->token | 1;

		thread->state = CLOSED;
		if (map_update(MAP_REF(thread_times), &key, thread, 0))
			count_lost_event();
		control->has_closed = 1;
	}
	map_delete(MAP_REF(thread_times), &task);
}

INLINE void end_run(struct thread_times *thread, const struct wait_control *control, u64 now)
{
	thread->totals.spent[RUNNING] += time_between(control, thread->since, now);
	thread->since = now;
	thread->woken = 0;
}

INLINE void add_wait(u64 *by_state, const struct wait *wait)
{
	int is_io = wait->event.detail == IO;

	by_state[IO] += is_io ? wait->blocked : 0;
	by_state[SLEEPING] += is_io ? 0 : wait->blocked;
	by_state[RUNNABLE] += wait->runnable;
}

/* No wake-up comes for a thread that never left the run queue, so its state need not be read. */
INLINE void end_wait(struct thread_times *thread, const struct wait_control *control, u64 now,
		     struct wait *wait)
{
	u64 ready = thread->woken && thread->state != RUNNABLE ? thread->woken : thread->since;

	wait->event.detail = thread->state == IO ? IO : SLEEPING;
	wait->blocked = time_between(control, thread->since, ready);
	wait->runnable = time_between(control, ready, now);
	wait->weight = 0;
	add_wait(thread->totals.spent, wait);
	thread->since = now;
	thread->state = RUNNING;
	thread->is_adopted = 0;
}

/* Makes a sample without a stack, which only identifies the thread. */
INLINE void identify(struct sample *sample, const struct state *state, u64 task)
{
	u64 leader = word_at(task + settings.task_leader);

	sample->time = monotonic_ns();
	sample->pid = process_id(state, task);
	sample->tid = thread_id(state, task);
	read_kernel(sample->process_name, sizeof(sample->process_name), leader + settings.task_comm);
	read_kernel(sample->thread_name, sizeof(sample->thread_name), task + settings.task_comm);
}
