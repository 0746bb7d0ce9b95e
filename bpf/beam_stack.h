/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
#pragma once

/*
 * On x86_64, Erlang's code runs with SP in the heap of its process, which beam.h copies. r13 has
 * that process, and r15 the top of its heap. Other programs fail the first test or the second.
 */
INLINE int is_on_erlang_stack(const struct sample *sample, u64 sp)
{
#ifdef EM_X86_64
	u64 process = sample->registers[13], heap_top = sample->registers[15], id, saved[2];

	if (sample->arch != EM_X86_64 || (sp - heap_top) >> 36 || heap_top % 8)
		return 0;
	read_user(&id, sizeof(id), process);
	read_user(saved, sizeof(saved), process + 80);
	return id % 16 == 3 && !((heap_top - saved[0]) >> 30) && !((saved[1] - saved[0]) >> 36);
#else
	return 0;
#endif
}
