// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Follows the targets' threads on and off the CPUs. docs/methods.md gives the method. */
#include "common.h"
#include "waits.h"
#include "thread_times.h"
#include "missed_switches.h"
#include "iowait.h"
#include "wait_stacks.h"
#include "blocked_threads.h"

MAP(moves);

/* 32-bit kernels extend a task's address with its sign in one place, and with zeros in another. */
#define TASK(address) ((u64)(kernel_word)(address))

/* Sends the wait if it already has a stack. Returns whether it needs one now. */
INLINE int wants_stack(const struct wait_control *control, struct cpu_state *cpu,
		       struct thread_times *thread, struct wait *wait, u64 now)
{
	if (!thread->sampled)
		return is_picked(control, cpu, thread, wait, now);
	send_wait(wait, thread, thread->sampled);
	thread->sampled = 0;
	return 0;
}

/* For a thread on a CPU. Returns whether `wait` has just ended and needs a stack. */
INLINE int update_times(struct wait_control *control, struct cpu_state *cpu,
			struct thread_times *thread, u64 task, u64 now, u32 is_leaving,
			struct wait *wait)
{
	struct sched_counts counts = {};

	read_sched_counts(&counts, task);

	int has_ended_wait = repair_times(thread, control, now, &counts, is_leaving, wait);

	end_run(thread, control, now);
	thread->counts = counts;
	return has_ended_wait && wants_stack(control, cpu, thread, wait, now);
}

/* For a thread whose stack is no longer that of its last wait. */
INLINE void update_current(struct wait_control *control, struct thread_times *thread, u64 task)
{
	struct cpu_state *cpu = only_entry(MAP_REF(cpu_states));

	if (cpu)
		update_times(control, cpu, thread, task, current_time(control), 0, &cpu->late_wait);
}

/* Returns the time, or 0 if the thread is not a target. */
INLINE u64 switch_in(void *ctx, const struct state *state, struct wait_control *control,
		     struct cpu_state *cpu, u64 task)
{
	struct thread_times *thread = times_of(task);

	cpu->resuming = 0;
	cpu->switched_to = task;
	if (!thread)
		return 0;

	u64 now = current_time(control);

	if (thread->state == RUNNING) { /* its switch-out was missed */
		if (!TASK_SWITCHES)
			count_lost_event();
		update_times(control, cpu, thread, task, now, 0, &cpu->wait);
		return now;
	}
	/* The run delay, which replaces a missed wake-up, is only counted after this tracepoint. */
	if (!has_missed_wakeup(thread)) {
		end_wait(thread, control, now, &cpu->wait);
		if (!wants_stack(control, cpu, thread, &cpu->wait, now))
			return now;
	}
	send_self_ipi(ctx, state, cpu, task);
	return now;
}

PROGRAM("raw_tp")
int on_switch(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct wait_control *control = only_entry(MAP_REF(wait_control));
	struct cpu_state *cpu = only_entry(MAP_REF(cpu_states));

	if (!state || !control || !cpu)
		return 0;

	u64 now = switch_in(ctx, state, control, cpu, TASK(ctx->args[2]));
	u64 task = TASK(ctx->args[1]);
	struct thread_times *thread = times_of(task);
	int is_runnable = (u8)ctx->args[0];

	if (thread) {
		u32 voluntary = thread->counts.voluntary;

		now = now ?: current_time(control);
		update_times(control, cpu, thread, task, now, 1, &cpu->late_wait);
		is_runnable |= TASK_SWITCHES && thread->counts.voluntary == voluntary;
	} else {
		if (is_target(process_id(state, task)))
			thread = start_thread_times(state, control, task, RUNNING);
		if (!thread)
			return 0;
		now = thread->since;
	}
	thread->state = is_runnable ? RUNNABLE : blocked_state(task);
	if (!is_target(thread->totals.event.pid))
		end_thread_times(thread, control, task);
	else if (now < control->end && !control->paused_at && cpu->paced_until < now + BURST_NS)
		thread->sampled = take_stack(ctx, state, control, cpu, thread);
	return 0;
}

/* From Linux 6.16, this tracepoint runs in the thread that resumes. */
PROGRAM("raw_tp")
int on_resume(struct tracepoint_context *ctx)
{
	struct cpu_state *cpu = only_entry(MAP_REF(cpu_states));
	u64 task = TASK(current_task());

	if (!cpu || cpu->switched_to == task)
		return 0;
	cpu->switched_to = task;

	struct state *state = get_state();
	struct thread_times *thread = times_of(task);

	if (state && thread && thread->state != RUNNING)
		send_self_ipi(ctx, state, cpu, task);
	return 0;
}

PROGRAM("raw_tp")
int on_interrupt(struct tracepoint_context *ctx)
{
	struct cpu_state *cpu = only_entry(MAP_REF(cpu_states));

	if (!cpu || !cpu->resuming)
		return 0;

	u64 task = cpu->resuming;
	struct state *state = get_state();
	struct wait_control *control = only_entry(MAP_REF(wait_control));
	struct thread_times *thread = times_of(task);

	cpu->resuming = 0;
	if (!state || !control || !thread || task != TASK(current_task()))
		return 0;
	if (thread->state != RUNNING &&
	    !update_times(control, cpu, thread, task, current_time(control), 0, &cpu->wait))
		return 0;
	if (!is_target(thread->totals.event.pid) ||
	    registers_digest(state, task) != cpu->registers_digest)
		return 0;

	u64 sampled = take_stack(ctx, state, control, cpu, thread);

	if (sampled)
		send_wait(&cpu->wait, thread, sampled);
	return 0;
}

PROGRAM("raw_tp")
int on_wakeup(struct tracepoint_context *ctx)
{
	struct thread_times *thread = times_of(TASK(ctx->args[0]));
	struct wait_control *control = only_entry(MAP_REF(wait_control));

	if (thread && control)
		thread->woken = current_time(control);
	return 0;
}

PROGRAM("raw_tp")
int on_new_task(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct wait_control *control = only_entry(MAP_REF(wait_control));
	u64 task = TASK(ctx->args[0]);
	struct thread_times *stale = times_of(task);

	if (!state || !control)
		return 0;
	if (stale) /* the task that had this address was not seen to exit */
		end_thread_times(stale, control, task);
	if (is_target(process_id(state, task)))
		start_thread_times(state, control, task, RUNNABLE);
	return 0;
}

/* Runs at an exec, which starts a launched command. Python also runs it on every CPU. */
PROGRAM("raw_tp")
int on_running(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct wait_control *control = only_entry(MAP_REF(wait_control));
	u64 task = TASK(current_task());

	if (!state || !control || !is_target(process_id(state, task)) ||
	    u32_at(task + settings.task_flags) & PF_EXITING) /* we may have interrupted on_exit() */
		return 0;

	struct thread_times *thread = times_of(task);

	if (thread) {
		update_current(control, thread, task);
		/* it has taken the leader's id */
		if (thread->totals.event.tid != thread_id(state, task))
			end_thread_times(thread, control, task);
	}
	start_thread_times(state, control, task, RUNNING);
	return 0;
}

PROGRAM("raw_tp")
int on_exit(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct wait_control *control = only_entry(MAP_REF(wait_control));
	u64 task = TASK(ctx->args[0]);
	struct thread_times *thread = times_of(task);

	if (!state || !control || !thread)
		return 0;

	update_current(control, thread, task);

	struct sample identity = {.cgroup = cgroup_id()};

	identify(&identity, state, task);
	send(&identity, sizeof(identity));
	end_thread_times(thread, control, task);
	return 0;
}

/* Only for a cgroup as the target. A blocked thread that moves causes no other event. */
PROGRAM("raw_tp")
int on_move(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct wait_control *control = only_entry(MAP_REF(wait_control));

	if (!state || !control)
		return 0;

	struct move move = {current_time(control), process_id(state, TASK(ctx->args[2]))};

	if (move.pid && map_push(MAP_REF(moves), &move, 0))
		count_lost_event();
	return 0;
}

/* Python runs the next three. They take find_task()'s arguments, and return 1 if it succeeds. */

PROGRAM("raw_tp")
int adopt(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct wait_control *control = only_entry(MAP_REF(wait_control));
	u64 task = state ? find_task(state, ctx) : 0;

	if (!state || !control || !task)
		return 0;
	if (times_of(task))
		return 1;

	struct thread_times *thread = start_thread_times(state, control, task, blocked_state(task));
	u64 blocked_since = ctx->args[3]; /* or 0 */

	if (thread && thread->is_adopted && blocked_since)
		thread->since = blocked_since;
	return 1;
}

PROGRAM("raw_tp")
int release(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	u64 task = state ? find_task(state, ctx) : 0;

	return task && !map_delete(MAP_REF(thread_times), &task);
}

PROGRAM("raw_tp")
int inspect(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct blocked_thread *blocked = only_entry(MAP_REF(blocked_thread));
	u64 task = state ? find_task(state, ctx) : 0;

	if (!state || !blocked || !task)
		return 0;
	read_blocked_thread(blocked, state, task);
	return 1;
}

/* Without BTF, these two find in_iowait at the start. */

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
