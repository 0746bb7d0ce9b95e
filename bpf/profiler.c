// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The sampler, and the programs that every mode needs. */
#include "common.h"
#include "losses.h"

MAP(cgroup_moves);
MAP(sampler_slots);

INLINE struct slot *slot_at(u32 number)
{
	return map_lookup(MAP_REF(sampler_slots), &number);
}

/*
 * Page faults come in bursts that no fixed period suits. Keep one event in
 * `stride`, at random, and double the stride for each second by which the
 * samples run ahead of the requested rate. The stride depends only on the past, so
 * using it as the weight is unbiased, and rare events are all kept.
 */
INLINE u64 paced_weight(struct slot *slot)
{
	u64 now = monotonic_ns();
	u64 ahead = slot->paced_until > now ? slot->paced_until - now : 0;
	u64 stride = 1ULL << (ahead >> 30 & 31);

	if (random_u32() & (stride - 1))
		return 0;
	slot->paced_until = now + ahead + settings.pace_ns;
	return stride;
}

INLINE u64 weight_of(void *ctx, struct slot *slot, const struct counts *counted)
{
	u64 period = *(u64 *)(ctx + PERF_CONTEXT_PERIOD);

	PIN(period); /* the verifier refuses one load for both, through a pointer into the context */
	if (settings.is_clock)
		return counted->tick_weight;
	return settings.pace_ns ? paced_weight(slot) : period;
}

/* Always returns 0, so that perf itself records nothing. */
PROGRAM("perf_event")
int on_sample(void *ctx)
{
	struct state *state = get_state();

	if (!state)
		return 0;

	u32 pid = process_id(state, current_task());

	if (!is_target(pid))
		return 0;

	u32 cpu = current_cpu();
	struct slot *slot = slot_at(cpu);
	struct counts *counted = map_lookup(MAP_REF(counts), &cpu);

	if (!slot || !counted)
		return 0;

	u64 weight = weight_of(ctx, slot, counted);

	if (!weight)
		return 0;
	if (!capture(ctx, state, cpu, pid, weight))
		count_loss(state, counted, pid, weight);
	mark_as_needed(pid);
	return 0;
}

PROGRAM("raw_tp")
int on_fork(struct tracepoint_context *ctx)
{
	struct state *state = get_state();

	if (!state)
		return 0;

	u32 parent = process_id(state, ctx->args[0]), child = process_id(state, ctx->args[1]);

	follow_fork(parent, child);
	if (child != parent)
		inherit_runtimes(parent, child);
	return 0;
}

PROGRAM("raw_tp")
int on_exec(struct tracepoint_context *ctx)
{
	struct state *state = get_state();

	if (!state)
		return 0;

	u32 pid = process_id(state, ctx->args[0]);

	follow_exec(pid);
	inherit_runtimes(0, pid);
	if (is_target(pid))
		report_exec(pid, ctx->args[0]);
	return 0;
}

PROGRAM("raw_tp")
int on_move(struct tracepoint_context *ctx)
{
	struct state *state = get_state();

	if (!state)
		return 0;

	struct cgroup_move move = {process_id(state, ctx->args[2]), monotonic_ns()};

	if (target_flags(move.pid))
		ring_output(MAP_REF(cgroup_moves), &move, sizeof(move), RING_FORCE_WAKEUP);
	return 0;
}

/* A CPU that goes offline loses its perf events, however soon it comes back. */
PROGRAM("raw_tp")
int on_hotplug(struct tracepoint_context *ctx)
{
	u32 cpu = ctx->args[0];
	struct counts *counted = map_lookup(MAP_REF(counts), &cpu);

	if (!counted)
		return 0;
	if (!counted->hotplug_since)
		counted->hotplug_since = monotonic_ns();
	counted->hotplug_steps++;
	return 0;
}

/*
 * The next two programs are never attached. ebpfprof/capture/bpf/kernel_layout.py
 * runs them on the profiler's own task, to find offsets.
 */

/* The size of the attributes, which is bpf()'s third argument. */
#define RUN_ATTRIBUTES_BYTES 80

/*
 * Takes the offset of the task's kernel stack, a distance from its base, and the
 * marker that is the system call's fourth argument. Returns 1 if the task's
 * registers are saved there.
 */
PROGRAM("raw_tp")
int calibrate(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct user_registers saved;
	u64 task = current_task();

	read_kernel(&saved, sizeof(saved), word_at(task + ctx->args[0]) + ctx->args[1]);
	if (!state || !has_syscall_arguments(&saved, RUN_ATTRIBUTES_BYTES, ctx->args[2]))
		return 0;

	u64 pid = word_at(task + settings.task_pid_struct);

	state->registers_distance = ctx->args[1];
	state->pid_level = u32_at(pid + settings.pid_level);
	state->pid_namespace = word_at(upid_at_level(pid, state->pid_level) + sizeof(kernel_word));
	return 1;
}

PROGRAM("raw_tp")
int peek(struct tracepoint_context *ctx)
{
	struct state *state = get_state();

	if (state) {
		state->task = (kernel_word)current_task();
		state->pid_and_tgid = current_pid_and_tgid();
		read_kernel(state->peeked, sizeof(state->peeked), ctx->args[0]);
	}
	return 0;
}
