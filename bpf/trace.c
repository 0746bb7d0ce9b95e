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

struct string_event {
	struct probe_event event;
	char text[MAX_STRING_BYTES];
};

/* The event is built in a slot, since it does not fit on BPF's stack of 512 bytes. */
INLINE void send_string(const struct hit *hit, u32 position, u64 address)
{
	u32 index = 0;

	if (map_pop(MAP_REF(free_slots), &index))
		return;

	struct string_event *record = (void *)slot_at(index);
	u64 size = record ? read_user_string(record->text, sizeof(record->text), address) : -1;

	PIN(size);
	if (record && size <= sizeof(record->text)) {
		init_event(&record->event, hit, EVENT_STRING);
		record->event.detail = position;
		send_probe_event(&record->event, sizeof(record->event) + size);
	}
	map_push(MAP_REF(free_slots), &index, 0);
}

INLINE void send_hit(const struct hit *hit, u32 kind)
{
	const struct probe_spec *spec = hit->spec;
	u32 counter = hit->pid % LOSS_COUNTERS;
	u64 *lost = map_lookup(MAP_REF(losses), &counter);
	u64 count = spec->arg_count;
	struct {
		struct probe_event event;
		u64 values[MAX_FETCH_ARGS];
	} record = {};

	PIN(count);
	if (!lost || count > MAX_FETCH_ARGS)
		return;
#pragma unroll
	for (u32 n = 0; n < MAX_FETCH_ARGS; n++)
		if (n < spec->arg_count)
			record.values[n] = fetch(hit, &spec->args[n]);
	init_event(&record.event, hit, kind);
	record.event.detail = hit->number;
	record.event.value = fetch(hit, &spec->entry_sp);
	/* When this changes, Python does not pair the hit with earlier ones. */
	record.event.token = *lost;
	if (!send_probe_event(&record.event, sizeof(record.event) + 8 * count))
		++*lost;
}

PROGRAM("uprobe")
int on_probe(void *ctx)
{
	struct hit hit;

	if (!read_hit(&hit, ctx))
		return 0;

	u64 start = monotonic_ns();
	u32 action = hit.spec->action;

	if (action == REPORT_WITH_CALLER)
		count_call(&hit, fetch(&hit, &hit.spec->args[1]));
	else if (action == REPORT_RETURN)
		count_return(&hit, fetch(&hit, &hit.spec->args[0]));

	int has_stack = action != REPORT && action != REPORT_RETURN && capture_caller(&hit);

#pragma nounroll
	for (u32 n = 0; n < MAX_FETCH_ARGS && n < hit.spec->arg_count; n++)
		if (hit.spec->args[n].is_string)
			send_string(&hit, n, fetch(&hit, &hit.spec->args[n]));
	send_hit(&hit, EVENT_HIT + has_stack);

	u32 cpu = current_cpu();
	struct cost *cost = map_lookup(MAP_REF(costs), &cpu);

	if (cost) {
		cost->hits++;
		cost->nanoseconds += monotonic_ns() - start;
	}
	return 0;
}
