/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Which blocks, sampled or not, were allocated during the recording ("fresh"). The old size of any
 * other block is unknown, so resizing it does not count as growth. Blocks in an evicted region
 * count as older.
 */
#pragma once

MAP(fresh_blocks); /* for each region, a bit for each address at which a block can start */
MAP(empty_region);

#define ONLY_IF_ABSENT 1
#define REGION_BITS 16
#define ALIGNMENT_BITS 4
#define BITMAP_BYTES (1 << (REGION_BITS - ALIGNMENT_BITS - 3))

struct block {
	u64 pid;
	u64 address;
};

INLINE u8 *fresh_byte(u32 pid, u64 address, int may_add)
{
	struct block region = {pid, address >> REGION_BITS};
	u8 *bitmap = map_lookup(MAP_REF(fresh_blocks), &region);

	if (!bitmap && may_add) {
		u32 only = 0;
		void *empty = map_lookup(MAP_REF(empty_region), &only);

		if (empty)
			map_update(MAP_REF(fresh_blocks), &region, empty, ONLY_IF_ABSENT);
		bitmap = map_lookup(MAP_REF(fresh_blocks), &region);
	}
	return bitmap ? bitmap + (address >> (ALIGNMENT_BITS + 3)) % BITMAP_BYTES : 0;
}

/*
 * Returns whether the block was fresh. If every block is sampled, Python knows this anyway. Linux
 * 5.10 has no atomic OR, but threads race only on blocks within the same 128 bytes.
 */
INLINE int set_fresh(u32 pid, u64 address, int is_fresh)
{
	u8 *byte = address && MEAN_BYTES != 1 ? fresh_byte(pid, address, is_fresh) : 0;

	if (!byte)
		return 0;

	u8 bit = 1 << (address >> ALIGNMENT_BITS) % 8;
	int was_fresh = (*byte & bit) != 0;

	if (was_fresh != is_fresh)
		*byte = is_fresh ? *byte | bit : *byte & ~bit;
	return was_fresh;
}
