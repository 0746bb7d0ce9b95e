/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Every source file includes this first. Each is loaded separately, and they share these maps. */
#pragma once

#include "loader.h"
#include "records.h"
#include "registers.h"

SETTINGS(struct settings, settings);

MAP(shared_state);

INLINE struct state *get_state(void)
{
	u32 only = 0;

	return map_lookup(MAP_REF(shared_state), &only);
}

#include "task.h"
#include "targets.h"
#include "capture.h"

struct tracepoint_context {
	u64 args[4];
};
