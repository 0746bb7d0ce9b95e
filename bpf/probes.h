/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the programs on uprobes share: which probe was hit, what it reads, and its stack. */
#pragma once

#include "common.h"
#include "probe_specs.h"

MAP(probe_state);
MAP(probe_specs);
MAP(cookies);
MAP(probe_slots);
MAP(free_slots);

INLINE struct slot *slot_at(u32 number)
{
	return map_lookup(MAP_REF(probe_slots), &number);
}

#define HAS_COOKIES settings.own[0]

#define PAUSED 2 /* in `probe_state`, which is 0 for off and 1 for on */

#define MAX_WAIT_NS 50000
#define MAX_WAIT_STEPS 2048

struct hit {
	void *ctx;
	const struct state *state;
	const struct probe_spec *spec;
	u32 number; /* of the probe, for Python */
	u32 pid;
	u32 is_paused;
};

/* Without BPF cookies, the probe's stub has stored the cookie in a map. */
INLINE u64 cookie_of(void *ctx)
{
	if (HAS_COOKIES)
		return attach_cookie(ctx);

	u64 thread = current_pid_and_tgid();
	u64 *stored = map_lookup(MAP_REF(cookies), &thread);

	return stored ? *stored : -1;
}

/* Fills in `hit`. Returns false unless a target has hit the probe during the recording. */
INLINE int read_hit(struct hit *hit, void *ctx)
{
	u32 only = 0;
	u32 *is_on = map_lookup(MAP_REF(probe_state), &only);
	const struct state *state = get_state();

	if (!is_on || !*is_on || !state)
		return 0;
	hit->pid = state->pid_level ? process_id(state, current_task()) : current_pid_and_tgid() >> 32;
	if (!is_target(hit->pid))
		return 0;

	u64 cookie = cookie_of(ctx);
	u32 index = cookie;
	const struct probe_spec *spec = map_lookup(MAP_REF(probe_specs), &index);

	if (!spec)
		return 0;
	hit->ctx = ctx;
	hit->is_paused = *is_on == PAUSED;
	hit->state = state;
	hit->spec = spec;
	hit->number = cookie >> 32;
	return 1;
}

INLINE u64 word_mask(const struct hit *hit)
{
	return -1ULL >> (64 - 8 * hit->spec->word_size);
}

INLINE u64 user_word(const struct hit *hit, u64 address)
{
	u64 word = 0;

	read_user(&word, ((hit->spec->word_size - 1) & 7) + 1, address);
	return word;
}

INLINE u64 fetch(const struct hit *hit, const struct fetch_arg *arg)
{
	u64 value = (long long)arg->displacement;

	if (arg->base != NO_REGISTER)
		value += word_at((u64)hit->ctx + arg->base);
	if (arg->index != NO_REGISTER)
		value += word_at((u64)hit->ctx + arg->index) * arg->scale;
	value &= word_mask(hit);
	return arg->is_memory ? user_word(hit, value) : value;
}

INLINE void init_event(struct probe_event *event, const struct hit *hit, u32 kind)
{
	event->time = monotonic_ns();
	event->value = event->token = event->detail = 0;
	event->pid = hit->pid;
	event->tid = thread_id(hit->state, current_task());
	event->kind = kind;
}

/* A target can hit probes faster than Python unwinds. It is slowed rather than losing events. */
INLINE void throttle(void)
{
	if (unread_bytes() < settings.ring_bytes / 2)
		return;

	u64 deadline = monotonic_ns() + MAX_WAIT_NS;

#pragma nounroll
	for (u32 steps = 0; steps < MAX_WAIT_STEPS && monotonic_ns() < deadline; steps++)
		;
}

/*
 * Returns whether a sample was sent. The last quarter of the ring is kept for probe events. Uprobe
 * programs can be preempted, so slots come from a free list, not one per CPU.
 */
INLINE int capture_caller(const struct hit *hit)
{
	u32 index = 0;

	throttle();
	if (unread_bytes() > settings.ring_bytes / 4 * 3 || map_pop(MAP_REF(free_slots), &index))
		return 0;

	int is_sent = capture(hit->ctx, hit->state, index, hit->pid, 0);

	map_push(MAP_REF(free_slots), &index, 0);
	return is_sent;
}
