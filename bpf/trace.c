// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Reports each hit of a probe. Python pairs them into calls. */
#include "return_sites.h"

MAP(losses);
MAP(costs);

#define LOSS_COUNTERS 4096

/* One for each CPU, in a cache line of its own. */
struct cost {
	u64 hits;
	u64 nanoseconds;
	u64 unused[6];
};

struct string_note {
	struct probe_event note;
	char text[MAX_STRING_BYTES];
};

/* It is built in a slot: a program and the functions that it calls have 512 bytes of stack in all. */
INLINE void send_string(const struct hit *hit, u32 operand, u64 address)
{
	u32 index = 0;

	if (map_pop(MAP_REF(free_slots), &index))
		return;

	struct string_note *record = (void *)slot_at(index);
	u64 size = record ? read_user_string(record->text, sizeof(record->text), address) : -1;

	PIN(size);
	if (record && size <= sizeof(record->text)) {
		begin_note(&record->note, hit, NOTE_STRING);
		record->note.detail = operand;
		send_note(&record->note, sizeof(record->note) + size);
	}
	map_push(MAP_REF(free_slots), &index, 0);
}

INLINE void send_hit(const struct hit *hit, u32 kind)
{
	const struct recipe *recipe = hit->recipe;
	u32 counter = hit->pid % LOSS_COUNTERS;
	u64 *lost = map_lookup(MAP_REF(losses), &counter);
	u64 count = recipe->operand_count;
	struct {
		struct probe_event note;
		u64 values[MAX_OPERANDS];
	} record = {};

	PIN(count);
	if (!lost || count > MAX_OPERANDS)
		return;
#pragma unroll
	for (u32 n = 0; n < MAX_OPERANDS; n++)
		if (n < recipe->operand_count)
			record.values[n] = evaluate(hit, &recipe->operands[n]);
	begin_note(&record.note, hit, kind);
	record.note.detail = hit->number;
	record.note.value = evaluate(hit, &recipe->entry_sp);
	/* By a change in this, Python knows not to pair hits across a loss. */
	record.note.token = *lost;
	if (!send_note(&record.note, sizeof(record.note) + 8 * count))
		++*lost;
}

PROGRAM("uprobe")
int on_probe(void *ctx)
{
	struct hit hit;

	if (!identify(&hit, ctx))
		return 0;

	u64 start = monotonic_ns();
	u32 action = hit.recipe->action;

	if (action == REPORT_WITH_CALLER)
		count_call(&hit, evaluate(&hit, &hit.recipe->operands[1]));
	else if (action == REPORT_RETURN)
		count_return(&hit, evaluate(&hit, &hit.recipe->operands[0]));

	int has_stack = action != REPORT && action != REPORT_RETURN && capture_caller(&hit);

#pragma nounroll
	for (u32 n = 0; n < MAX_OPERANDS && n < hit.recipe->operand_count; n++)
		if (hit.recipe->operands[n].is_string)
			send_string(&hit, n, evaluate(&hit, &hit.recipe->operands[n]));
	send_hit(&hit, NOTE_HIT + has_stack);

	u32 cpu = current_cpu();
	struct cost *cost = map_lookup(MAP_REF(costs), &cpu);

	if (cost) {
		cost->hits++;
		cost->nanoseconds += monotonic_ns() - start;
	}
	return 0;
}
