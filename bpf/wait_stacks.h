/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Which waits get stacks. While a CPU is within its rate, all do, as they begin. Beyond it they
 * are picked as they end, by their length: all that reach a threshold, and one in each
 * threshold's worth of the briefer ones. The threshold doubles as the CPU runs further ahead.
 *
 * The switch that ends a wait still runs in the thread before, where the stack cannot be read.
 * So we ring a doorbell: a perf event's wake-up, for which the CPU sends itself an interrupt.
 * That arrives when the scheduler lets interrupts in again, on the resumed thread's stack.
 */
#pragma once

MAP(desks);
MAP(doorbells);
MAP(switch_slots); /* both of its users run with interrupts off */

INLINE struct slot *slot_at(u32 number)
{
	return map_lookup(MAP_REF(switch_slots), &number);
}

#define BURST_NS 500000000
/* Thresholds, as powers of two. A thread's first stack is worth more, and is not paced. */
#define LEAST_THRESHOLD 10
#define FIRST_STACK_THRESHOLD 27
#define GREATEST_THRESHOLD 39

#define THIS_CPU 0xffffffffULL

static long (*const perf_output)(void *ctx, void *map, u64 cpu, void *data, u64 size) = (void *)25;

INLINE u64 threshold_shift(const struct period *period, const struct desk *desk, u64 now)
{
	u64 excess = desk->paced_until > now + BURST_NS ? desk->paced_until - now - BURST_NS : 0;
	u64 shift = LEAST_THRESHOLD + (excess >> (period->doubling_shift & 63));

	return shift < GREATEST_THRESHOLD ? shift : GREATEST_THRESHOLD;
}

/* Returns the sample's time, or 0 if it was lost. */
INLINE u64 take_stack(void *ctx, const struct state *state, const struct period *period,
		      struct desk *desk, struct timesheet *sheet)
{
	u32 cpu = current_cpu();
	struct slot *slot = slot_at(cpu);
	u64 now = time_in(period);

	if (sheet->has_stack || threshold_shift(period, desk, now) <= FIRST_STACK_THRESHOLD)
		desk->paced_until =
			(desk->paced_until > now ? desk->paced_until : now) + period->interval;
	sheet->has_stack = 1;
	return slot && capture(ctx, state, cpu, sheet->totals.note.pid, 0) ? slot->sample.time : 0;
}

INLINE void send_wait(struct wait *wait, const struct timesheet *sheet, u64 sampled)
{
	wait->note.time = monotonic_ns();
	wait->note.pid = sheet->totals.note.pid;
	wait->note.tid = sheet->totals.note.tid;
	wait->note.kind = NOTE_WAIT;
	wait->note.token = sampled;
	send_note(&wait->note, sizeof(*wait));
}

/* Each turn has its mark at a random point: a fixed one would fall in step with a loop. */
INLINE u64 marks_passed(struct timesheet *sheet, u32 steps)
{
	u64 passed = sheet->progress <= sheet->mark && sheet->mark < sheet->progress + steps;

	sheet->progress += steps;
	if (sheet->progress < TURN)
		return passed;
	sheet->progress -= TURN;
	sheet->mark = random_u32() % TURN;
	return passed + (sheet->mark < sheet->progress);
}

INLINE int is_picked(const struct period *period, struct desk *desk, struct timesheet *sheet,
		     struct wait *wait, u64 now)
{
	u64 length = wait->blocked + wait->runnable;
	u64 shift = threshold_shift(period, desk, now);

	if (!sheet->has_stack && shift > FIRST_STACK_THRESHOLD)
		shift = FIRST_STACK_THRESHOLD;
	if (length >> shift)
		return 1;
	add_wait(sheet->totals.brief, wait);
	wait->stands_for = marks_passed(sheet, length * TURN >> shift) << shift;
	return wait->stands_for != 0;
}

/* It changes once the thread has been back in its own code. */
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
			PIN(digest); /* or the compiler saves all the words up, on the stack */
		}
	}
	return digest;
}

INLINE void ring_doorbell(void *ctx, const struct state *state, struct desk *desk, u64 task)
{
	desk->registers_digest = registers_digest(state, task);
	*(volatile u64 *)&desk->owed_to = task;
	perf_output(ctx, MAP_REF(doorbells), THIS_CPU, &desk->owed_to, 4);
}
