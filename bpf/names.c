// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Formats a kernel address with %pS. It is run directly, never attached, and needs Linux 5.13. */
#include "loader.h"
#include "records.h"

SETTINGS(struct settings, settings);
MAP(answer);

/* The verifier requires a read-only format, so it is passed in the settings. */
#define FORMAT ((const char *)settings.own)
#define ANSWER_BYTES 1024

static long (*const print)(char *to, u32 size, const char *format, u64 *values, u32 bytes) = (void *)165;

PROGRAM("raw_tp")
int name_address(u64 *arguments)
{
	u32 only = 0;
	u64 address = arguments[0];
	char *text = map_lookup(MAP_REF(answer), &only);

	return text ? print(text, ANSWER_BYTES, FORMAT, &address, sizeof(address)) : 0;
}
