// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Samples allocations by their bytes, and reports when the sampled blocks are freed. */
#include "probes.h"
#include "heap_sampling.h"
#include "heap_origins.h"

MAP(open_calls);
MAP(sampled_blocks);
MAP(latest_losses);

#define FIXED 0x10
#define ANONYMOUS 0x20
#define MAX_ALLOCATOR_STACK (64 << 10)

/* A thread's outermost call of an allocator. */
struct call {
	u64 sp; /* at its entry; 0 once it has ended */
	u64 old_block; /* if it is being resized, and was sampled */
	u64 old_size; /* of a mapping */
	u64 resized; /* the block that is being resized, sampled or not */
	u64 result_address;
	u32 number;
	u8 is_sampled;
	u8 is_mapping;
	u8 is_fresh; /* it resizes nothing from before the recording */
};

/* When a probe event of this process was lost. Its earlier blocks may have been freed. */
struct lost_event {
	u64 pid;
	u64 time;
};

INLINE void report(const struct hit *hit, u32 kind, u64 value, u64 token, u32 detail)
{
	struct probe_event event;

	init_event(&event, hit, kind);
	event.value = value;
	event.token = token;
	event.detail = detail;
	if (!send_probe_event(&event, sizeof(event))) {
		struct lost_event loss = {hit->pid, event.time};

		map_update(MAP_REF(latest_losses), &loss.pid, &loss, 0);
	}
}

/* The last eighth of the ring is kept for the frees of blocks that have been sampled already. */
INLINE int has_room_for_block(void)
{
	if (unread_bytes() < settings.ring_bytes / 8 * 7)
		return 1;

	struct counts *counted = own_counts();

	if (counted)
		counted->lost_events++;
	return 0;
}

INLINE int track(const struct hit *hit, u64 address)
{
	struct block block = {hit->pid, address};
	u8 nothing = 0;

	return MEAN_BYTES == 1 || !map_update(MAP_REF(sampled_blocks), &block, &nothing, 0);
}

/* Returns whether the block was sampled. The lookup avoids the lock of a delete for most calls. */
INLINE int untrack(const struct hit *hit, u64 address)
{
	struct block block = {hit->pid, address};

	if (!address || MEAN_BYTES == 1)
		return address != 0;
	return map_lookup(MAP_REF(sampled_blocks), &block) &&
	       !map_delete(MAP_REF(sampled_blocks), &block);
}

INLINE u64 arg(const struct hit *hit, u32 n)
{
	return fetch(hit, &hit->spec->args[n]);
}

INLINE struct call *current_call(void)
{
	u64 thread = current_pid_and_tgid();
	struct call *call = map_lookup(MAP_REF(open_calls), &thread);

	if (call)
		return call;

	struct call none;

	__builtin_memset(&none, 0, sizeof(none));
	map_update(MAP_REF(open_calls), &thread, &none, 0);
	return map_lookup(MAP_REF(open_calls), &thread);
}

/* At the same SP, only another function can have been reached by a tail call. */
INLINE int is_nested(const struct call *outer, u64 sp, u32 number)
{
	return outer->sp - sp < MAX_ALLOCATOR_STACK && (sp != outer->sp || number != outer->number);
}

/* MAP_FIXED replaces what was mapped there, whatever its other arguments are. */
INLINE void release_fixed_range(const struct hit *hit)
{
	u64 address = hit->spec->action == MAP_MEMORY ? arg(hit, FIXED_ADDRESS) : 0;

	if (address && arg(hit, MAP_FLAGS) & FIXED)
		report(hit, EVENT_UNMAP, address, arg(hit, SIZE), 0);
}

INLINE void enter(const struct hit *hit, struct call *call, u64 sp)
{
	u32 action = hit->spec->action;

	if (is_nested(call, sp, hit->number))
		return;
	call->sp = 0;
	release_fixed_range(hit);
	if (action == MAP_MEMORY && !(arg(hit, MAP_FLAGS) & ANONYMOUS && arg(hit, PROTECTION)))
		return;

	u64 size = arg(hit, SIZE) * arg(hit, COUNT);
	u64 weight = sampled_bytes(size ?: 1, sp ^ arg(hit, CALLER));
	u64 old_block = arg(hit, OLD_BLOCK);

	if (weight && !has_room_for_block())
		weight = 0;
	call->resized = size ? old_block : 0;
	call->is_fresh = !old_block || set_fresh(hit->pid, old_block, 0) || MEAN_BYTES == 1;
	call->sp = action == ALLOCATE_ENTRY_ONLY ? 0 : sp;
	call->number = hit->number;
	call->is_sampled = weight != 0;
	call->is_mapping = action == MAP_MEMORY;
	call->old_block = call->old_size = call->result_address = 0;
	if (action == MAP_MEMORY) {
		call->old_block = old_block;
		call->old_size = arg(hit, OLD_SIZE);
	} else {
		call->result_address = arg(hit, RESULT_ADDRESS);
		/* Now, since another thread may get the block before this call returns. */
		if (untrack(hit, old_block)) {
			report(hit, size ? EVENT_REALLOC : EVENT_FREE, old_block, 0, 0);
			call->old_block = size ? old_block : 0;
		}
	}
	if (weight) {
		u32 flags = capture_caller(hit) * ALLOC_WITH_STACK;

		flags |= call->is_mapping * ALLOC_IS_MAPPING;
		flags |= !call->is_fresh * ALLOC_RESIZES_OLDER;
		report(hit, EVENT_ALLOC, size, weight, flags);
		if (!call->sp)
			report(hit, EVENT_ALLOC_ABANDONED, 0, 0, 0);
	}
}

/* During a pause, returns are not probed, so a resized block counts as freed. */
INLINE void release_old_block(const struct hit *hit)
{
	u64 old_block = arg(hit, OLD_BLOCK);

	release_fixed_range(hit);
	set_fresh(hit->pid, old_block, 0);
	if (old_block && hit->spec->action == MAP_MEMORY)
		report(hit, EVENT_UNMAP, old_block, arg(hit, OLD_SIZE), 0);
	else if (untrack(hit, old_block))
		report(hit, EVENT_FREE, old_block, 0, 0);
}

INLINE void finish(const struct hit *hit, const struct call *call, u64 result)
{
	int is_tracked = 1;

	if (call->is_mapping) {
		if (result == word_mask(hit))
			result = 0;
		if (result && call->old_block)
			report(hit, EVENT_UNMAP, call->old_block, call->old_size, 0);
	} else {
		if (call->result_address)
			result = (u32)result ? 0 : user_word(hit, call->result_address);
		if (result ? call->is_sampled : call->old_block)
			is_tracked = track(hit, result ?: call->old_block);
	}
	set_fresh(hit->pid, result ?: call->resized, call->is_fresh);
	if (call->is_sampled || call->old_block)
		report(hit, EVENT_ALLOC_RETURN, result, 0, is_tracked);
}

INLINE void leave(const struct hit *hit, struct call *call, u64 sp)
{
	u32 action = hit->spec->action;

	if (!call->sp || (action != ABANDON && sp < call->sp))
		return;
	call->sp = 0;
	if (action == RETURN)
		finish(hit, call, arg(hit, 0));
	else if (call->is_sampled || call->old_block)
		report(hit, action == UNKNOWN_TAIL_CALL ? EVENT_ALLOC_ABANDONED : EVENT_ALLOC_RETURN,
		       0, 0, 0);
}

PROGRAM("uprobe")
int on_probe(void *ctx)
{
	struct hit hit;

	if (!read_hit(&hit, ctx))
		return 0;

	u32 action = hit.spec->action;

	if (action == FREE || action == UNMAP) {
		u64 address = arg(&hit, 0);

		set_fresh(hit.pid, address, 0);
		if (action == UNMAP)
			report(&hit, EVENT_UNMAP, address, arg(&hit, 1), 0);
		else if (untrack(&hit, address))
			report(&hit, EVENT_FREE, address, 0, 0);
		return 0;
	}
	if (hit.is_paused && action <= MAP_MEMORY) {
		release_old_block(&hit);
		return 0;
	}

	struct call *call = current_call();
	u64 sp = fetch(&hit, &hit.spec->entry_sp);

	if (!call)
		return 0;
	if (action <= MAP_MEMORY)
		enter(&hit, call, sp);
	else
		leave(&hit, call, sp);
	return 0;
}
