/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Finds the files of known runtimes in the current process, so that its first sample has their
 * frames. It follows the path that a debugger does:
 *
 *   auxiliary vector -> program headers -> dynamic section -> the loader's list of link_maps
 *
 * Later samples only check whether that list has grown. Python fills in what cannot be found here.
 */
#pragma once

MAP(runtime_files);
MAP(runtime_count); /* of the entries that were ever added to runtime_files */
MAP(runtimes);

#define AT_PHDR 3
#define PT_DYNAMIC 2
#define PT_PHDR 6
#define DT_DEBUG 21
#define MAX_SEGMENTS 16

/* A file's first page may be untouched while the loader starts. After a fork it can stay so. */
#define SEARCH_RETRIES 8
#define NO_OBJECTS 1 /* as next_object: the program has no loader */

enum table { IN_AUXV, IN_SEGMENTS, IN_DYNAMIC, IN_OBJECTS };

INLINE void examine_file(struct walk *walk, u64 address)
{
	u64 hash = 0;

	if (read_user(walk->head, FILE_HEAD_BYTES, address)) {
		walk->search.has_missed |= address;
		return;
	}
#pragma unroll
	for (u32 n = 0; n < FILE_HEAD_BYTES / 8; n++)
		hash = hash * 31 + walk->head[n];

	const struct runtime_file *file = map_lookup(MAP_REF(runtime_files), &hash);

	if (!file)
		return;

	u64 index = (file->tag - FIRST_LIST_TAG) % LIST_TAGS;

	if (walk->process.present >> index & 1)
		return;
	walk->process.present |= 1 << index;
	walk->process.mapped[index] = (struct mapped_runtime){hash, address - file->head_address};
}

/* Reads one entry of the current table. */
STEP(search_files)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct walk *walk = &slot->walk;
	struct file_search *search = &walk->search;
	u64 word = walk->word_bytes, entry = search->cursor, file;

	if (search->table == IN_AUXV) {
		u64 type = as_pointer(walk, word_at(entry));

		search->cursor += 2 * word;
		if (type != AT_PHDR)
			return type != 0;
		search->table = IN_SEGMENTS;
		search->cursor = as_pointer(walk, word_at(entry + word));
		file = search->cursor & -PAGE_BYTES;
	} else if (search->table == IN_SEGMENTS) {
		u32 type = read_user_word(entry);
		u64 address = read_pointer(walk, entry + 2 * word);

		search->cursor += 8 + 6 * word;
		if (type == PT_PHDR)
			search->bias = entry - address;
		if (type == PT_DYNAMIC) {
			search->table = IN_DYNAMIC;
			search->cursor = search->bias + address;
		}
		return ++search->segments < MAX_SEGMENTS;
	} else if (search->table == IN_DYNAMIC) {
		u64 type = read_pointer(walk, entry), debug = read_pointer(walk, entry + word);

		search->cursor += 2 * word;
		if (type != DT_DEBUG)
			return type != 0;
		search->table = IN_OBJECTS;
		search->cursor = debug + word;
		if (!debug) /* the loader has yet to start */
			walk->process.next_object = 0;
		return debug != 0;
	} else {
		u64 object = read_pointer(walk, entry);

		walk->process.next_object = entry;
		if (!object)
			return 0;
		search->cursor = object + 3 * word;
		file = read_pointer(walk, object);
	}
	examine_file(walk, file);
	return 1;
}

/* Sets walk->process. Returns whether the process has a runtime. */
GLOBAL(find_runtimes)
{
	struct slot *slot = slot_at(number);

	if (!slot)
		return 0;

	struct sample *sample = &slot->sample;
	struct walk *walk = &slot->walk;
	struct process_runtimes *process = &walk->process;
	u32 only = 0;
	const u64 *file_count = map_lookup(MAP_REF(runtime_count), &only);

	if (!file_count || !*file_count)
		return 0;

	const struct process_runtimes *known = map_lookup(MAP_REF(runtimes), &sample->pid);

	walk->word_bytes = sample->arch == EM_386 || sample->arch == EM_ARM ? 4 : 8;
	if (known && (known->initial_sp == sample->initial_sp || !known->initial_sp))
		*process = *known;
	else
		*process = (struct process_runtimes){sample->initial_sp, sample->time << 22 | sample->pid};

	walk->search = (struct file_search){IN_OBJECTS, process->next_object};
	if (process->file_count != *file_count || !process->next_object) {
		walk->search.table = IN_AUXV;
		walk->search.cursor = word_at(current_task() + settings.task_mm) + settings.mm_auxv;
		process->file_count = *file_count;
		process->next_object = NO_OBJECTS;
	} else if (process->next_object == NO_OBJECTS || !read_pointer(walk, process->next_object)) {
		return process->present != 0;
	}
	REPEAT(search_files, number);
	if (walk->search.has_missed && process->retries++ < SEARCH_RETRIES)
		process->next_object = 0;
	map_update(MAP_REF(runtimes), &sample->pid, process, 0);
	return process->present != 0;
}

/* A child runs its parent's runtimes from its first instruction. A parent of 0 removes them. */
INLINE void inherit_runtimes(u32 parent, u32 child)
{
	const struct process_runtimes *process = map_lookup(MAP_REF(runtimes), &parent);

	if (process)
		map_update(MAP_REF(runtimes), &child, process, 0);

	struct process_runtimes *inherited = map_lookup(MAP_REF(runtimes), &child);

	if (inherited && !process)
		map_delete(MAP_REF(runtimes), &child);
	else if (inherited) /* siblings put different code at the same addresses */
		inherited->salt = monotonic_ns() << 22 | child;
}
