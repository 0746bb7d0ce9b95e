/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Which waits get stacks. While a CPU is within its sample rate, every wait does, as it begins.
 * Above the rate, waits are picked by length as they end: all that reach a threshold, and one per
 * threshold of time in the shorter ones. The threshold doubles as the CPU gets further ahead.
 *
 * The switch that ends a wait runs in the previous thread, where the stack cannot be read. So the
 * CPU sends itself an IPI, by waking up a perf event. The interrupt arrives when the scheduler
 * enables interrupts again, on the resumed thread's stack.
 */
#pragma once

MAP(cpu_states);
MAP(self_ipi_events);
MAP(switch_slots); /* both of its users run with interrupts off */

INLINE struct slot *slot_at(u32 number)
{
	return map_lookup(MAP_REF(switch_slots), &number);
}

#define BURST_NS 500000000
/* Thresholds, as powers of two. A thread's first stack is worth more, and is not paced. */
#define MIN_THRESHOLD 10
#define FIRST_STACK_THRESHOLD 27
#define MAX_THRESHOLD 39

#define THIS_CPU 0xffffffffULL

static long (*const perf_output)(void *ctx, void *map, u64 cpu, void *data, u64 size) =
	(void *)25;

INLINE u64 threshold_shift(const struct wait_control *control, const struct cpu_state *cpu, u64 now)
{
	u64 excess = cpu->paced_until > now + BURST_NS ? cpu->paced_until - now - BURST_NS : 0;
	u64 shift = MIN_THRESHOLD + (excess >> (control->doubling_shift & 63));

	return shift < MAX_THRESHOLD ? shift : MAX_THRESHOLD;
}

/* Returns the sample's time, or 0 if it was lost. */
INLINE u64 take_stack(void *ctx, const struct state *state, const struct wait_control *control,
		      struct cpu_state *cpu, struct thread_times *thread)
{
	u32 index = current_cpu();
	struct slot *slot = slot_at(index);
	u64 now = current_time(control);

	if (thread->has_stack || threshold_shift(control, cpu, now) <= FIRST_STACK_THRESHOLD)
		cpu->paced_until =
			(cpu->paced_until > now ? cpu->paced_until : now) + control->interval;
	thread->has_stack = 1;
	if (!slot || !capture(ctx, state, index, thread->totals.event.pid, 0))
		return 0;
	return slot->sample.time;
}

INLINE void send_wait(struct wait *wait, const struct thread_times *thread, u64 sampled)
{
	wait->event.time = monotonic_ns();
	wait->event.pid = thread->totals.event.pid;
	wait->event.tid = thread->totals.event.tid;
	wait->event.kind = EVENT_WAIT;
	wait->event.token = sampled;
	send_probe_event(&wait->event, sizeof(*wait));
}

/* Each stratum's mark is at a random point, since a fixed one could align with a loop. */
INLINE u64 marks_passed(struct thread_times *thread, u32 steps)
{
	u64 passed = thread->progress <= thread->mark && thread->mark < thread->progress + steps;

	thread->progress += steps;
	if (thread->progress < STRATUM_STEPS)
		return passed;
	thread->progress -= STRATUM_STEPS;
	thread->mark = random_u32() % STRATUM_STEPS;
	return passed + (thread->mark < thread->progress);
}

INLINE int is_picked(const struct wait_control *control, struct cpu_state *cpu,
		     struct thread_times *thread, struct wait *wait, u64 now)
{
	u64 length = wait->blocked + wait->runnable;
	u64 shift = threshold_shift(control, cpu, now);

	if (!thread->has_stack && shift > FIRST_STACK_THRESHOLD)
		shift = FIRST_STACK_THRESHOLD;
	if (length >> shift)
		return 1;
	add_wait(thread->totals.brief, wait);
	wait->weight = marks_passed(thread, length * STRATUM_STEPS >> shift) << shift;
	return wait->weight != 0;
}

/* A hash of the user registers. It changes once the thread has returned to user space. */
INLINE u64 registers_digest(const struct state *state, u64 task)
{
	u32 words[(sizeof(struct user_registers) + 4) / 8]; /* half: BPF's stack is small */
	u64 saved = word_at(task + settings.task_stack) + state->registers_distance;
	u64 digest = 0;

#pragma unroll
	for (int half = 0; half < 2; half++) {
		read_kernel(words, sizeof(words), saved + half * (sizeof(struct user_registers) - sizeof(words)));
#pragma unroll
		for (int n = 0; n < sizeof(words) / 4; n++) {
			digest = digest * 33 + words[n];
			PIN(digest); /* otherwise the compiler keeps all the words on the stack */
		}
	}
	return digest;
}

INLINE void send_self_ipi(void *ctx, const struct state *state, struct cpu_state *cpu, u64 task)
{
	cpu->registers_digest = registers_digest(state, task);
	*(volatile u64 *)&cpu->resuming = task;
	perf_output(ctx, MAP_REF(self_ipi_events), THIS_CPU, &cpu->resuming, 4);
}
