// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Follows the targets' threads on and off the CPUs. docs/methods.md gives the method. */
#include "common.h"
#include "waits.h"
#include "timesheets.h"
#include "missed_switches.h"
#include "iowait.h"
#include "wait_stacks.h"
#include "sleepers.h"

MAP(moves);

/* 32-bit kernels extend a task's address with its sign in one place, and with zeros in another. */
#define TASK(address) ((u64)(kernel_word)(address))

/* Sends the wait if it has its stack. Returns whether it is to get one now. */
INLINE int wants_stack(const struct period *period, struct desk *desk, struct timesheet *sheet,
		       struct wait *wait, u64 now)
{
	if (!sheet->sampled)
		return is_picked(period, desk, sheet, wait, now);
	send_wait(wait, sheet, sheet->sampled);
	sheet->sampled = 0;
	return 0;
}

/* For a thread on a CPU. Returns whether `wait` has just ended and is to get a stack. */
INLINE int update_timesheet(struct period *period, struct desk *desk, struct timesheet *sheet,
			    u64 task, u64 now, u32 is_leaving, struct wait *wait)
{
	struct sched_counts counts = {};

	read_sched_counts(&counts, task);

	int has_ended_wait = catch_up(sheet, period, now, &counts, is_leaving, wait);

	end_run(sheet, period, now);
	sheet->counts = counts;
	return has_ended_wait && wants_stack(period, desk, sheet, wait, now);
}

/* For a thread that has left the stack of its last wait. */
INLINE void update_current(struct period *period, struct timesheet *sheet, u64 task)
{
	struct desk *desk = only_entry(MAP_REF(desks));

	if (desk)
		update_timesheet(period, desk, sheet, task, time_in(period), 0, &desk->late_wait);
}

/* Returns the time, if it had to ask for it. */
INLINE u64 switch_in(void *ctx, const struct state *state, struct period *period,
		     struct desk *desk, u64 task)
{
	struct timesheet *sheet = timesheet_of(task);

	desk->owed_to = 0;
	desk->switched_to = task;
	if (!sheet)
		return 0;

	u64 now = time_in(period);

	if (sheet->state == RUNNING) { /* its switch-out was missed */
		if (!TASK_SWITCHES)
			count_lost_event();
		update_timesheet(period, desk, sheet, task, now, 0, &desk->wait);
		return now;
	}
	/* The run delay, which replaces a missed wake-up, is only counted after this tracepoint. */
	if (!has_missed_wakeup(sheet)) {
		end_wait(sheet, period, now, &desk->wait);
		if (!wants_stack(period, desk, sheet, &desk->wait, now))
			return now;
	}
	ring_doorbell(ctx, state, desk, task);
	return now;
}

PROGRAM("raw_tp")
int on_switch(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));
	struct desk *desk = only_entry(MAP_REF(desks));

	if (!state || !period || !desk)
		return 0;

	u64 now = switch_in(ctx, state, period, desk, TASK(ctx->args[2]));
	u64 task = TASK(ctx->args[1]);
	struct timesheet *sheet = timesheet_of(task);
	int is_runnable = (u8)ctx->args[0];

	if (sheet) {
		u32 voluntary = sheet->counts.voluntary;

		now = now ?: time_in(period);
		update_timesheet(period, desk, sheet, task, now, 1, &desk->late_wait);
		is_runnable |= TASK_SWITCHES && sheet->counts.voluntary == voluntary;
	} else {
		if (is_target(process_id(state, task)))
			sheet = open_timesheet(state, period, task, RUNNING);
		if (!sheet)
			return 0;
		now = sheet->since;
	}
	sheet->state = is_runnable ? RUNNABLE : blocked_state(task);
	if (!is_target(sheet->totals.note.pid))
		close_timesheet(sheet, period, task);
	else if (now < period->end && !period->paused_at && desk->paced_until < now + BURST_NS)
		sheet->sampled = take_stack(ctx, state, period, desk, sheet);
	return 0;
}

/* From Linux 6.16, a thread reports by itself that it has resumed. */
PROGRAM("raw_tp")
int on_resume(struct tracepoint_context *ctx)
{
	struct desk *desk = only_entry(MAP_REF(desks));
	u64 task = TASK(current_task());

	if (!desk || desk->switched_to == task)
		return 0;
	desk->switched_to = task;

	struct state *state = get_state();
	struct timesheet *sheet = timesheet_of(task);

	if (state && sheet && sheet->state != RUNNING)
		ring_doorbell(ctx, state, desk, task);
	return 0;
}

PROGRAM("raw_tp")
int on_interrupt(struct tracepoint_context *ctx)
{
	struct desk *desk = only_entry(MAP_REF(desks));

	if (!desk || !desk->owed_to)
		return 0;

	u64 task = desk->owed_to;
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));
	struct timesheet *sheet = timesheet_of(task);

	desk->owed_to = 0;
	if (!state || !period || !sheet || task != TASK(current_task()))
		return 0;
	if (sheet->state != RUNNING &&
	    !update_timesheet(period, desk, sheet, task, time_in(period), 0, &desk->wait))
		return 0;
	if (!is_target(sheet->totals.note.pid) || registers_digest(state, task) != desk->registers_digest)
		return 0;

	u64 sampled = take_stack(ctx, state, period, desk, sheet);

	if (sampled)
		send_wait(&desk->wait, sheet, sampled);
	return 0;
}

PROGRAM("raw_tp")
int on_wakeup(struct tracepoint_context *ctx)
{
	struct timesheet *sheet = timesheet_of(TASK(ctx->args[0]));
	struct period *period = only_entry(MAP_REF(shared_period));

	if (sheet && period)
		sheet->woken = time_in(period);
	return 0;
}

PROGRAM("raw_tp")
int on_birth(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));
	u64 task = TASK(ctx->args[0]);
	struct timesheet *stale = timesheet_of(task);

	if (!state || !period)
		return 0;
	if (stale) /* the task that had this address was not seen to exit */
		close_timesheet(stale, period, task);
	if (is_target(process_id(state, task)))
		open_timesheet(state, period, task, RUNNABLE);
	return 0;
}

/* At an exec, which starts a launched command; and Python runs it on every CPU now and then. */
PROGRAM("raw_tp")
int on_running(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));
	u64 task = TASK(current_task());

	if (!state || !period || !is_target(process_id(state, task)) ||
	    u32_at(task + settings.task_flags) & PF_EXITING) /* we may have interrupted on_exit() */
		return 0;

	struct timesheet *sheet = timesheet_of(task);

	if (sheet) {
		update_current(period, sheet, task);
		if (sheet->totals.note.tid != thread_id(state, task)) /* it took the leader's */
			close_timesheet(sheet, period, task);
	}
	open_timesheet(state, period, task, RUNNING);
	return 0;
}

PROGRAM("raw_tp")
int on_exit(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));
	u64 task = TASK(ctx->args[0]);
	struct timesheet *sheet = timesheet_of(task);

	if (!state || !period || !sheet)
		return 0;

	update_current(period, sheet, task);

	struct sample identity = {.cgroup = cgroup_id()};

	identify(&identity, state, task);
	send(&identity, sizeof(identity));
	close_timesheet(sheet, period, task);
	return 0;
}

/* Only for a cgroup as the target. Blocked threads that come or go make no other event. */
PROGRAM("raw_tp")
int on_move(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));

	if (!state || !period)
		return 0;

	struct move move = {time_in(period), process_id(state, TASK(ctx->args[2]))};

	if (move.pid && map_push(MAP_REF(moves), &move, 0))
		count_lost_event();
	return 0;
}

/* The three below are never attached. They take what find_task() does, and return 1 if it finds. */

PROGRAM("raw_tp")
int adopt(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));
	u64 task = state ? find_task(state, ctx) : 0;

	if (!state || !period || !task)
		return 0;
	if (timesheet_of(task))
		return 1;

	struct timesheet *sheet = open_timesheet(state, period, task, blocked_state(task));
	u64 blocked_since = ctx->args[3]; /* or 0 */

	if (sheet && sheet->is_adopted && blocked_since)
		sheet->since = blocked_since;
	return 1;
}

PROGRAM("raw_tp")
int release(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	u64 task = state ? find_task(state, ctx) : 0;

	return task && !map_delete(MAP_REF(timesheets), &task);
}

PROGRAM("raw_tp")
int inspect(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct sleeper *sleeper = only_entry(MAP_REF(shared_sleeper));
	u64 task = state ? find_task(state, ctx) : 0;

	if (!state || !sleeper || !task)
		return 0;
	describe_sleeper(sleeper, state, task);
	return 1;
}

/* And these two stand in for BTF, at the start. */

PROGRAM("raw_tp")
int find_flags(struct tracepoint_context *ctx)
{
	struct iowait_flag *flag = only_entry(MAP_REF(iowait_flag));

	return flag && locate_flags(flag, current_task());
}

PROGRAM("raw_tp")
int find_iowait(struct tracepoint_context *ctx)
{
	struct iowait_flag *flag = only_entry(MAP_REF(iowait_flag));

	if (flag)
		locate_iowait(flag, current_task());
	return 0;
}
