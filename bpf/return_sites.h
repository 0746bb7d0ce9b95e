/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Asks Python for a probe where a traced call will return to, and for its removal once other
 * code passes there too often. The requests have their own ring, which is read at once.
 */
#pragma once

#include "probes.h"

MAP(return_sites);
MAP(site_requests);

#define SPARE_HITS 256 /* a power of two */
#define HITS_PER_CALL 8
#define RETRY_FACTOR 16

struct site_key {
	u64 pid;
	u64 address;
};

/* Threads can race on these counts, which only makes a request earlier or later. */
struct return_site {
	u64 calls;
	u64 next_request; /* at this many calls */
	long long hits_left;
};

struct site_request {
	u64 address; /* 0 to remove the probe */
	u32 pid;
	u32 number; /* of the probe that was hit */
};

INLINE struct return_site *site_at(const struct hit *hit, u64 address)
{
	struct site_key key = {hit->pid, address};
	struct return_site fresh = {};
	struct return_site *site = map_lookup(MAP_REF(return_sites), &key);

	if (site)
		return site;
	fresh.hits_left = SPARE_HITS;
	map_update(MAP_REF(return_sites), &key, &fresh, 0);
	return map_lookup(MAP_REF(return_sites), &key);
}

INLINE void send_request(const struct hit *hit, u64 address)
{
	struct site_request request = {address, hit->pid, hit->number};

	ring_output(MAP_REF(site_requests), &request, sizeof(request), RING_FORCE_WAKEUP);
}

INLINE void count_call(const struct hit *hit, u64 return_address)
{
	struct return_site *site = return_address ? site_at(hit, return_address) : 0;

	if (!site)
		return;
	if (++site->calls >= site->next_request) {
		site->next_request = site->calls * RETRY_FACTOR;
		if (site->hits_left < SPARE_HITS)
			site->hits_left = SPARE_HITS;
		send_request(hit, return_address);
	}
	site->hits_left += HITS_PER_CALL;
}

INLINE void count_return(const struct hit *hit, u64 address)
{
	struct return_site *site = site_at(hit, address);

	/* The request is repeated, since the ring may have been full. */
	if (site && --site->hits_left < 0 && (~site->hits_left & (SPARE_HITS - 1)) == 0)
		send_request(hit, 0);
}
