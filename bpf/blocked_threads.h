/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds a blocked thread by its id and reads its registers, since it triggers no event. */
#pragma once

MAP(blocked_thread);

/* A PID namespace keeps its ids in a radix tree. A node starts with the shift of its digit. */
#define NODE_TAG 2
#define NODE_SLOTS_OFFSET (5 * sizeof(kernel_word))
#define NODE_SLOTS 64
#define MAX_TREE_HEIGHT 4

/*
 * Takes a thread's id, the offset of the tree's root in a namespace, and that of the task's link
 * in a struct pid. Returns 0 if they lead to no such thread, as when it is gone.
 */
INLINE u64 find_task(const struct state *state, const struct tracepoint_context *ctx)
{
	u32 tid = ctx->args[0];
	u64 entry = word_at(state->pid_namespace + ctx->args[1]);

#pragma unroll
	for (int level = 0; level < MAX_TREE_HEIGHT; level++) {
		if ((entry & 3) != NODE_TAG)
			break;

		u64 node = entry - NODE_TAG;
		u64 digit = (tid >> (u32_at(node) & 31)) % NODE_SLOTS;

		entry = word_at(node + NODE_SLOTS_OFFSET + digit * sizeof(kernel_word));
	}

	/* In a task, that link follows the pointer to the struct pid. */
	u64 pointer = word_at(entry + ctx->args[2]) - sizeof(kernel_word);
	u64 task = (kernel_word)(pointer - settings.task_pid_struct);

	return entry && word_at(pointer) == entry && thread_id(state, task) == tid ? task : 0;
}

INLINE void read_blocked_thread(struct blocked_thread *blocked, const struct state *state, u64 task)
{
	struct sample *sample = &blocked->sample;
	struct user_registers saved;

	identify(sample, state, task);
	read_kernel(&saved, sizeof(saved), word_at(task + settings.task_stack) + state->registers_distance);
	sample->arch = 0;
	if (!has_user_stack(task) || !stack_pointer(&saved))
		return;
	sample->arch = store_registers(sample->registers, &saved);
	sample->initial_sp = word_at(word_at(task + settings.task_mm) + settings.mm_start_stack);
	blocked->stack_pointer = stack_pointer(&saved);
	blocked->thread_pointer = thread_data(task, &saved);
}
