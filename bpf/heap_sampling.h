/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Which allocations are sampled, and what they weigh. */
#pragma once

MAP(strata);

#define MEAN_BYTES settings.own[1] /* 1 takes every allocation */
#define STRATUM_BITS 10

struct stratum {
	u32 used;
	u32 chosen; /* from 1; 0 until the first choice */
};

INLINE u32 choose_byte(void)
{
	return ((u64)random_u32() * MEAN_BYTES >> 32) + 1;
}

/*
 * The weight of an allocation in bytes, or 0 if it is not sampled. This is stratified sampling:
 * each call site's bytes are split into runs of MEAN_BYTES, and one random byte of each run is
 * chosen. All bytes have the same chance, and a site's total is off by at most one run.
 */
INLINE u64 sampled_bytes(u64 size, u64 site)
{
	if (size >= MEAN_BYTES)
		return size;

	u32 index = site * 0x9e3779b97f4a7c15 >> (64 - STRATUM_BITS);
	struct stratum *stratum = map_lookup(MAP_REF(strata), &index);

	if (!stratum)
		return 0;

	u64 chosen = stratum->chosen ?: choose_byte();
	u64 used = stratum->used + size;
	u64 hits = stratum->used < chosen && chosen <= used;

	if (used >= MEAN_BYTES) {
		used -= MEAN_BYTES;
		chosen = choose_byte();
		hits += chosen <= used;
	}
	stratum->used = used;
	stratum->chosen = chosen;
	return hits * MEAN_BYTES;
}
