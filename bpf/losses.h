/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Adds up, for each thread, the samples that did not fit into the ring. */
#pragma once

MAP(losses);

INLINE void count_loss(const struct state *state, struct counts *counted, u32 pid, u64 weight)
{
	u64 task = current_task(), now = monotonic_ns();
	struct loss first = {.samples = 1, .weight = weight, .first_time = now, .last_time = now};
	struct loss_key *key = &first.key;

	key->pid = pid;
	key->tid = thread_id(state, task);
	read_kernel(key->process_name, sizeof(key->process_name),
		    word_at(task + settings.task_leader) + settings.task_comm);
	current_comm(key->thread_name, sizeof(key->thread_name));
	key->cgroup = cgroup_id();
	key->cpu = current_cpu();
	key->epoch = counted->epoch;

	struct loss *loss = map_lookup(MAP_REF(losses), key);

	if (loss) {
		loss->samples++;
		loss->weight += weight;
		loss->last_time = now;
	} else if (map_update(MAP_REF(losses), key, &first, 0)) {
		counted->unattributed_samples++;
		counted->unattributed_weight += weight;
	}
}
