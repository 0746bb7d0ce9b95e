/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * A thread of Go's runs on its goroutine's stack, or on its own, the system stack, and one
 * chain of calls can cross between them. We find both by the runtime's structures, whose
 * pointers to each other also tell us that it is Go: a short process is gone before Python
 * could say so. instruments/switches/goroutines.py does the same for threads that are blocked.
 */
#pragma once

/* The start of a g: a goroutine, or what stands for the system stack. */
struct go_g {
	u64 low, high;
	u64 unused[4];
	u64 m; /* its thread, which starts with the address of the system stack's g */
	u64 sp, pc, self, closure;
	u64 link[2]; /* the second before Go 1.25 */
};

#define M_GOROUTINE 184 /* a word further before Go 1.25 */

struct go_thread {
	struct goroutine goroutine;
	u64 system_low, system_high;
	u64 running; /* the g that it has made the current one */
	struct go_g last_read;
};

/* The stacks that Go allocates have sizes that are powers of two. */
INLINE int is_on_go_stack(u64 sp, u64 low, u64 high)
{
	u64 size = high - low;

	return sp - low < size && !(size & (size - 1)) && low % 2048 == 0;
}

/* Where the register is all that we go by. 0 if it shows no goroutine. */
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

/* C code leaves the thread-local alone, but not the register. Pure Go may have only that. */
INLINE int find_go_thread(struct go_thread *thread, const struct user_registers *saved, u32 pid,
			  u64 thread_pointer)
{
	struct stack_page key = {.pid = pid, .page = GO_THREAD_LOCAL_PAGE};
	u64 *learned = map_lookup(MAP_REF(stack_tops), &key);
	u64 running, m = 0;

	if (read_go(&running, 8, thread_pointer + (learned ? *learned : GO_THREAD_LOCAL)))
		m = find_system_stack(thread, running);
	if (!m)
		m = find_system_stack(thread, goroutine_register(saved));
	if (m)
		find_goroutine(thread, m);
	return m != 0;
}

/*
 * How much of the goroutine's stack is in use while the thread is on the system stack, or 0
 * if we cannot tell. Calls to the vDSO go there without a word, and keep SP in a register.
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
