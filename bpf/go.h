/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Chooses which parts of a Go thread's stacks to copy.
 *
 * The thread runs on its goroutine's stack or on its system stack, and one call chain can cross
 * between them. Both are found from the runtime's g and m structures. Their pointers to each other
 * also identify the process as Go, since a short process exits before user space could detect it.
 * ebpfprof/runtimes/go/blocked_threads.py does the same for blocked threads.
 */
#pragma once

/* The first fields of a g, which describes a goroutine or a system stack. */
struct go_g {
	u64 low, high;
	u64 unused[4];
	u64 m; /* its thread, which starts with the address of the system stack's g */
	u64 sp, pc, self, closure;
	u64 link[2]; /* before Go 1.25, the second is the saved link register */
};

#define M_GOROUTINE 184 /* the offset of m.curg, which is one word further before Go 1.25 */

struct go_thread {
	struct goroutine goroutine;
	u64 system_low, system_high;
	u64 running; /* the thread's current g */
	struct go_g last_read;
};

/* The stacks that Go allocates have sizes that are powers of two. */
INLINE int is_on_go_stack(u64 sp, u64 low, u64 high)
{
	u64 size = high - low;

	return sp - low < size && !(size & (size - 1)) && low % 2048 == 0;
}

/* The top of the goroutine's stack, from its register alone. 0 if there is no goroutine. */
INLINE u64 goroutine_stack_top(const struct user_registers *saved, u64 sp)
{
	kernel_word bounds[2];

	read_user(bounds, sizeof(bounds), goroutine_register(saved));
	return is_on_go_stack(sp, bounds[0], bounds[1]) ? bounds[1] : 0;
}

#ifdef GO_THREAD_LOCAL

/* A read that faults is slow, so it is not tried for what cannot be an address. */
INLINE int read_go(void *to, u32 size, u64 address)
{
	return address >> 16 && !(address & 0xffff000000000007) && !read_user(to, size, address);
}

/* Returns the thread's m, or 0. Other programs' data fails the first tests. */
INLINE u64 find_system_stack(struct go_thread *thread, u64 running)
{
	struct go_g *g = &thread->last_read;
	u64 system;

	if (!read_go(g, sizeof(*g), running) || g->low >= g->high || g->high - g->low > 1ULL << 36)
		return 0;

	u64 m = g->m;

	if (!read_go(&system, 8, m) || !read_go(g, sizeof(*g), system) || g->m != m)
		return 0;
	thread->running = running;
	thread->system_low = g->low;
	thread->system_high = g->high;
	thread->goroutine = (struct goroutine){.system_sp = g->sp};
	return m;
}

INLINE void find_goroutine(struct go_thread *thread, u64 m)
{
	struct goroutine *goroutine = &thread->goroutine;
	struct go_g *g = &thread->last_read;
	u64 words[2];

	read_user(words, sizeof(words), m + M_GOROUTINE);

	u64 address = words[1] ?: words[0];

	if (!read_go(g, sizeof(*g), address) || g->m != m)
		return;
	goroutine->address = address;
	goroutine->low = g->low;
	goroutine->high = g->high;
	goroutine->sp = g->sp;
	goroutine->pc = g->pc;
	goroutine->link = words[1] ? g->link[1] : g->link[0];
}

/* C code preserves the thread-local g but not the register. Pure Go may have only the register. */
INLINE int find_go_thread(struct go_thread *thread, const struct user_registers *saved, u32 pid,
			  u64 thread_pointer)
{
	struct stack_page key = {.pid = pid, .page = GO_THREAD_LOCAL_PAGE};
	u64 *offset = map_lookup(MAP_REF(stack_tops), &key);
	u64 running, m = 0;

	if (read_go(&running, 8, thread_pointer + (offset ? *offset : GO_THREAD_LOCAL)))
		m = find_system_stack(thread, running);
	if (!m)
		m = find_system_stack(thread, goroutine_register(saved));
	if (m)
		find_goroutine(thread, m);
	return m != 0;
}

/*
 * The goroutine's SP while the thread is on the system stack, or 0 if it is unknown. Calls to the
 * vDSO switch stacks without updating the g, and keep SP in a register.
 */
INLINE u64 goroutine_sp(const struct go_thread *thread, const struct user_registers *saved)
{
	const struct goroutine *g = &thread->goroutine;
	u64 size = g->high - g->low, kept = go_kept_sp(saved);
	u64 sp = g->sp - g->low < size ? g->sp : 0;

	if (thread->running != g->address)
		return sp;
	if (kept - g->low >= size)
		return 0;
	return sp && sp < kept ? sp : kept;
}

#else
#define find_go_thread(thread, saved, pid, thread_pointer) 0
#define goroutine_sp(thread, saved) 0
#endif

/* More system stack than a new thread uses, and less than any callback from C uses. */
#define THREAD_START_BYTES 128

/* The stack that has the callers, if it is not the one that SP is on. */
struct second_stack {
	u64 low, high;
	u64 is_sp_known; /* then the limit cuts off the top, not the bottom */
	u64 flags; /* of the sample, unless the limit cuts it */
	u64 system_top; /* of a third stack: a signal may interrupt either of Go's two */
};

struct plan {
	struct second_stack second;
	struct go_thread go;
	struct user_registers saved;
};

_Static_assert(sizeof(struct plan) <= sizeof(((struct slot *)0)->plan), "no room for the plan");

/* Go knows only roughly where a stack made by the C library ends. */
INLINE u64 system_stack_top(const struct sample *sample, const struct go_thread *thread,
			    u64 thread_top)
{
	u64 sp = thread->goroutine.system_sp;
	u64 top = sample->tid == sample->pid ? sample->initial_sp : thread_top;

	if (top <= sp || is_on_go_stack(sp, thread->system_low, thread->system_high))
		return thread->system_high;
	return top;
}

/* Adds the goroutine's section, and sets the second stack and copy_end, unless on a signal stack. */
INLINE void plan_go_stacks(struct slot *slot, const struct user_registers *saved, u64 thread_top)
{
	struct sample *sample = &slot->sample;
	struct plan *plan = (void *)slot->plan;
	struct second_stack *second = &plan->second;
	struct go_thread *thread = &plan->go;
	const struct goroutine *g = &thread->goroutine;

	if (!find_go_thread(thread, saved, sample->pid, thread_top))
		return;

	u64 used = *(volatile u64 *)&slot->used & (PAGE_BYTES - 8);
	struct section *section = (void *)sample + used;
	u64 sp = stack_pointer(saved);

	section->tag = SECTION_GOROUTINE;
	section->size = sizeof(*g);
	*(struct goroutine *)(section + 1) = *g;
	slot->used = used + sizeof(*section) + sizeof(*g);

	if (sample->copy_end) {
		second->low = g->high ? g->low : thread->system_low;
		second->high = g->high ?: thread->system_high;
		second->system_top = g->high ? thread->system_high : 0;
	} else if (sp - g->low < g->high - g->low) {
		sample->copy_end = g->high & ~7ULL;
		if (thread->system_high - g->system_sp > THREAD_START_BYTES) {
			second->low = g->system_sp;
			second->high = system_stack_top(sample, thread, thread_top);
			second->is_sp_known = 1;
		}
	} else {
		u64 low = goroutine_sp(thread, saved);

		if (is_on_go_stack(sp, thread->system_low, thread->system_high))
			sample->copy_end = thread->system_high;
		second->low = low ?: g->low;
		second->high = g->high;
		second->is_sp_known = low != 0;
	}
}
