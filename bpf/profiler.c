// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The programs that ebpfprof runs in the kernel. */
#include "loader.h"
#include "records.h"
#include "registers.h"

SETTINGS(struct settings, settings);

#include "task.h"
#include "targets.h"
#include "capture.h"

MAP(shared_state);
MAP(sampler_slots);

struct tracepoint_context {
	u64 args[2];
};

struct perf_context {
	struct user_registers interrupted;
	u64 period;
};

INLINE struct state *get_state(void)
{
	u32 only = 0;

	return map_lookup(MAP_REF(shared_state), &only);
}

/*
 * Page faults come in bursts that no fixed period suits. Keep one event in
 * `stride`, at random, and double the stride for each second by which the
 * samples run ahead of the asked rate. The stride depends on the past alone, so
 * weighing by it is unbiased, and rare events are all kept.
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

/* Returns 0 throughout, so that perf itself records nothing. */
PROGRAM("perf_event")
int on_sample(struct perf_context *ctx)
{
	struct state *state = get_state();

	if (!state)
		return 0;

	u32 pid = process_id(state, current_task());

	if (!(marks_of(pid) & TARGET_SAMPLE))
		return 0;

	u32 cpu = current_cpu();
	struct slot *slot = map_lookup(MAP_REF(sampler_slots), &cpu);

	if (!slot)
		return 0;

	u64 weight = settings.pace_ns ? paced_weight(slot) : ctx->period;

	if (weight)
		capture(ctx, state, slot, pid, weight);
	return 0;
}

PROGRAM("raw_tp")
int on_fork(struct tracepoint_context *ctx)
{
	struct state *state = get_state();

	if (state)
		follow_fork(process_id(state, ctx->args[0]), process_id(state, ctx->args[1]));
	return 0;
}

PROGRAM("raw_tp")
int on_exec(struct tracepoint_context *ctx)
{
	struct state *state = get_state();

	if (state)
		follow_exec(process_id(state, ctx->args[0]));
	return 0;
}

/*
 * Never attached: the profiler runs it on itself, with a marker in a spare
 * system call argument. Returns 1 if its saved registers lie args[0] bytes
 * above the base of its kernel stack, which BTF does not tell.
 */
PROGRAM("raw_tp")
int calibrate(struct tracepoint_context *ctx)
{
	struct state *state = get_state();
	struct user_registers saved;
	u64 task = current_task();

	read_kernel(&saved, sizeof(saved), saved_registers(task, ctx->args[0]));
	if (!state || fourth_syscall_argument(&saved) != ctx->args[1])
		return 0;

	u64 pid = word_at(task + settings.task_pid_struct);

	state->registers_distance = ctx->args[0];
	state->pid_level = u32_at(pid + settings.pid_level);
	state->pid_namespace = word_at(upid_at_level(pid, state->pid_level) + sizeof(kernel_word));
	return 1;
}
