// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Follows the targets' threads on and off the CPUs. docs/methods.md gives the method. */
#include "common.h"
#include "waits.h"
#include "timesheets.h"
#include "iowait.h"
#include "wait_stacks.h"
#include "sleepers.h"

/* 32-bit kernels extend a task's address with its sign in one place, and with zeros in another. */
#define TASK(address) ((u64)(kernel_word)(address))

/* Returns the time, if it had to ask for it. */
INLINE u64 switch_in(void *ctx, const struct state *state, const struct period *period,
		     struct desk *desk, u64 task)
{
	struct timesheet *sheet = timesheet_of(task);

	desk->owed_to = 0;
	if (!sheet)
		return 0;

	u64 now = time_in(period);

	end_wait(sheet, period, now, &desk->wait);
	if (sheet->sampled)
		send_wait(&desk->wait, sheet, sheet->sampled);
	else if (is_picked(period, desk, sheet, now))
		ring_doorbell(ctx, state, desk, task);
	sheet->sampled = 0;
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

	if (!sheet && is_target(process_id(state, task)))
		sheet = open_timesheet(state, period, task, RUNNING);
	if (!sheet)
		return 0;
	now = now ?: time_in(period);
	end_run(sheet, period, now);
	sheet->state = (u8)ctx->args[0] ? RUNNABLE : blocked_state(task);
	if (!is_target(sheet->totals.note.pid))
		close_timesheet(sheet, task);
	else if (now < period->end && !period->paused_at && desk->paced_until < now + BURST_NS)
		sheet->sampled = take_stack(ctx, state, period, desk, sheet);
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
	if (!state || !period || !sheet || task != TASK(current_task()) ||
	    !is_target(sheet->totals.note.pid) ||
	    registers_digest(state, task) != desk->registers_digest)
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

	if (stale) /* the task that had this address was not seen to exit */
		close_timesheet(stale, task);
	if (state && period && is_target(process_id(state, task)))
		open_timesheet(state, period, task, RUNNABLE);
	return 0;
}

/* At an exec, which starts a launched command; and Python runs it on every CPU at the start. */
PROGRAM("raw_tp")
int on_running(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));
	u64 task = TASK(current_task());

	if (!state || !period || !is_target(process_id(state, task)))
		return 0;

	struct timesheet *sheet = timesheet_of(task);

	if (sheet && sheet->totals.note.tid != thread_id(state, task)) { /* it took the leader's */
		end_run(sheet, period, time_in(period));
		close_timesheet(sheet, task);
	}
	sheet = open_timesheet(state, period, task, RUNNING);
	if (sheet)
		sheet->state = RUNNING;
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

	struct sample identity = {.cgroup = cgroup_id()};

	identify(&identity, state, task);
	send(&identity, sizeof(identity));
	end_run(sheet, period, time_in(period));
	close_timesheet(sheet, task);
	return 0;
}

/* The two below are never attached. They take what find_task() does, and return 1 if it finds. */

PROGRAM("raw_tp")
int adopt(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct period *period = only_entry(MAP_REF(shared_period));
	u64 task = state ? find_task(state, ctx) : 0;

	if (!state || !period || !task)
		return 0;
	open_timesheet(state, period, task, blocked_state(task));
	return 1;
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
