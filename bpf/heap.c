// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Samples allocations by their bytes, and tells when the sampled blocks are freed. */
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
	u64 old_block; /* if it is being resized, and Python may know it */
	u64 old_size; /* of a mapping */
	u64 offered; /* the block that is being resized, known or not */
	u64 result_address;
	u32 number;
	u8 is_sampled;
	u8 is_mapping;
	u8 is_fresh; /* it resizes nothing from before the recording */
};

/* A note of this process was lost then, so its earlier blocks may have been freed. */
struct lost_note {
	u64 pid;
	u64 time;
};

INLINE void tell(const struct hit *hit, u32 kind, u64 value, u64 token, u32 detail)
{
	struct probe_event note;

	begin_note(&note, hit, kind);
	note.value = value;
	note.token = token;
	note.detail = detail;
	if (!send_note(&note, sizeof(note))) {
		struct lost_note loss = {hit->pid, note.time};

		map_update(MAP_REF(latest_losses), &loss.pid, &loss, 0);
	}
}

/* The last eighth of the ring is kept for the frees of blocks that have been sampled already. */
INLINE int has_room_for_a_block(void)
{
	if (unread_bytes() < settings.ring_bytes / 8 * 7)
		return 1;

	struct counts *counted = own_counts();

	if (counted)
		counted->lost_notes++;
	return 0;
}

INLINE int track(const struct hit *hit, u64 address)
{
	struct block block = {hit->pid, address};
	u8 nothing = 0;

	return MEAN_BYTES == 1 || !map_update(MAP_REF(sampled_blocks), &block, &nothing, 0);
}

/* Returns whether Python may know the block. Looking first spares most calls a lock. */
INLINE int untrack(const struct hit *hit, u64 address)
{
	struct block block = {hit->pid, address};

	if (!address || MEAN_BYTES == 1)
		return address != 0;
	return map_lookup(MAP_REF(sampled_blocks), &block) && !map_delete(MAP_REF(sampled_blocks), &block);
}

INLINE u64 operand(const struct hit *hit, u32 n)
{
	return evaluate(hit, &hit->recipe->operands[n]);
}

INLINE struct call *call_of_thread(void)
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

/* Whatever it maps, and even without access, MAP_FIXED replaces what was there. */
INLINE void release_fixed_range(const struct hit *hit)
{
	u64 address = hit->recipe->action == MAP_MEMORY ? operand(hit, FIXED_ADDRESS) : 0;

	if (address && operand(hit, MAP_FLAGS) & FIXED)
		tell(hit, NOTE_UNMAPPED, address, operand(hit, SIZE), 0);
}

INLINE void enter(const struct hit *hit, struct call *call, u64 sp)
{
	u32 action = hit->recipe->action;

	if (is_nested(call, sp, hit->number))
		return;
	call->sp = 0;
	release_fixed_range(hit);
	if (action == MAP_MEMORY && !(operand(hit, MAP_FLAGS) & ANONYMOUS && operand(hit, PROTECTION)))
		return;

	u64 size = operand(hit, SIZE) * operand(hit, COUNT);
	u64 weight = sampled_bytes(size ?: 1, sp ^ operand(hit, CALLER));
	u64 old_block = operand(hit, OLD_BLOCK);

	if (weight && !has_room_for_a_block())
		weight = 0;
	call->offered = size ? old_block : 0;
	call->is_fresh = !old_block || set_fresh(hit->pid, old_block, 0) || MEAN_BYTES == 1;
	call->sp = action == ALLOCATE_UNSEEN ? 0 : sp;
	call->number = hit->number;
	call->is_sampled = weight != 0;
	call->is_mapping = action == MAP_MEMORY;
	call->old_block = call->old_size = call->result_address = 0;
	if (action == MAP_MEMORY) {
		call->old_block = old_block;
		call->old_size = operand(hit, OLD_SIZE);
	} else {
		call->result_address = operand(hit, RESULT_ADDRESS);
		/* Now, since another thread may get the block before this call returns. */
		if (untrack(hit, old_block)) {
			tell(hit, size ? NOTE_RESIZING : NOTE_FREED, old_block, 0, 0);
			call->old_block = size ? old_block : 0;
		}
	}
	if (weight) {
		u32 flags = capture_caller(hit) * ASKED_WITH_STACK;

		flags |= call->is_mapping * ASKED_FOR_MAPPING | !call->is_fresh * ASKED_TO_RESIZE_OLDER;
		tell(hit, NOTE_ASKED, size, weight, flags);
		if (!call->sp)
			tell(hit, NOTE_LEFT, 0, 0, 0);
	}
}

/* In a pause, calls are not followed to their ends: a block that is resized is taken to be gone. */
INLINE void release_old_block(const struct hit *hit)
{
	u64 old_block = operand(hit, OLD_BLOCK);

	release_fixed_range(hit);
	set_fresh(hit->pid, old_block, 0);
	if (old_block && hit->recipe->action == MAP_MEMORY)
		tell(hit, NOTE_UNMAPPED, old_block, operand(hit, OLD_SIZE), 0);
	else if (untrack(hit, old_block))
		tell(hit, NOTE_FREED, old_block, 0, 0);
}

INLINE void finish(const struct hit *hit, const struct call *call, u64 result)
{
	int is_tracked = 1;

	if (call->is_mapping) {
		if (result == word_mask(hit))
			result = 0;
		if (result && call->old_block)
			tell(hit, NOTE_UNMAPPED, call->old_block, call->old_size, 0);
	} else {
		if (call->result_address)
			result = (u32)result ? 0 : user_word(hit, call->result_address);
		if (result ? call->is_sampled : call->old_block)
			is_tracked = track(hit, result ?: call->old_block);
	}
	set_fresh(hit->pid, result ?: call->offered, call->is_fresh);
	if (call->is_sampled || call->old_block)
		tell(hit, NOTE_RETURNED, result, 0, is_tracked);
}

INLINE void leave(const struct hit *hit, struct call *call, u64 sp)
{
	u32 action = hit->recipe->action;

	if (!call->sp || (action != ABANDON && sp < call->sp))
		return;
	call->sp = 0;
	if (action == RETURN)
		finish(hit, call, operand(hit, 0));
	else if (call->is_sampled || call->old_block)
		tell(hit, action == DETOUR ? NOTE_LEFT : NOTE_RETURNED, 0, 0, 0);
}

PROGRAM("uprobe")
int on_probe(void *ctx)
{
	struct hit hit;

	if (!identify(&hit, ctx))
		return 0;

	u32 action = hit.recipe->action;

	if (action == FREE || action == UNMAP) {
		u64 address = operand(&hit, 0);

		set_fresh(hit.pid, address, 0);
		if (action == UNMAP)
			tell(&hit, NOTE_UNMAPPED, address, operand(&hit, 1), 0);
		else if (untrack(&hit, address))
			tell(&hit, NOTE_FREED, address, 0, 0);
		return 0;
	}
	if (hit.is_paused && action <= MAP_MEMORY) {
		release_old_block(&hit);
		return 0;
	}

	struct call *call = call_of_thread();
	u64 sp = evaluate(&hit, &hit.recipe->entry_sp);

	if (!call)
		return 0;
	if (action <= MAP_MEMORY)
		enter(&hit, call, sp);
	else
		leave(&hit, call, sp);
	return 0;
}
