/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Macros and helpers that let one source work with libbpf and bcc, without kernel headers. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE static inline __attribute__((always_inline))

/*
 * Python creates the maps and picks the settings. Either way the verifier sees
 * the settings as constants, so loops and buffers are sized at load time.
 */
#ifdef LOADER_BCC
#define PROGRAM(type)
#define MAP(name) enum { name##_fd = MAP_FD_##name }
#define MAP_REF(name) ((void *)bpf_pseudo_fd(1, name##_fd))
#define SETTINGS(type, name) static const type name = {SETTING_VALUES}
/* bcc cannot call a function, so it calls a helper of a made-up number. Python then links them. */
#define DECLARE_GLOBAL(name)                                           \
	static int (*const name)(u32 number) = (void *)NUMBER_OF_##name; \
	INLINE int name##_body(u32 number)
#define DEFINE_GLOBAL(name) INLINE int name##_body(u32 number)
#else
#define SECTION(name) __attribute__((section(name), used))
#define PROGRAM(type) SECTION(type)
#define MAP(name) struct { int (*type)[2]; } name SECTION(".maps")
#define MAP_REF(name) (&name)
#define SETTINGS(type, name) const volatile type name = {0}
char program_license[] SECTION("license") = "Dual MIT/GPL";
#define DECLARE_GLOBAL(name) __attribute__((noinline)) int name(u32 number)
#define DEFINE_GLOBAL(name) int name(u32 number)
#endif

/*
 * Defines a function that takes the number of a slot. The verifier checks every iteration of a
 * loop, but such a function only once.
 */
#define GLOBAL(name)          \
	DECLARE_GLOBAL(name); \
	DEFINE_GLOBAL(name)

/* REPEAT runs a STEP until it returns 0, at most 4096 times. */
#define STEP(name)                                               \
	DECLARE_GLOBAL(name);                                    \
	GLOBAL(name##_64)                                        \
	{                                                        \
		_Pragma("nounroll") for (u32 n = 0; n < 64; n++) \
			if (!name(number))                       \
				return 0;                        \
		return 1;                                        \
	}                                                        \
	DEFINE_GLOBAL(name)
#define REPEAT(name, number) _Pragma("nounroll") for (u32 n = 0; n < 64 && name##_64(number); n++)

/* Helpers by number. bcc rewrites calls whose names start with "bpf_". */
static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const monotonic_ns)(void) = (void *)5;
static u32 (*const random_u32)(void) = (void *)7;
static u64 (*const current_pid_and_tgid)(void) = (void *)14;
static long (*const current_comm)(void *to, u32 size) = (void *)16;
static u64 (*const current_task)(void) = (void *)35;
static long (*const is_under_cgroup)(void *map, u32 index) = (void *)37;
static long (*const kernel_stack)(void *ctx, void *to, u32 size, u64 flags) = (void *)67;
static u64 (*const current_cgroup)(void) = (void *)80;
static long (*const map_push)(void *map, const void *value, u64 flags) = (void *)87;
static long (*const map_pop)(void *map, void *value) = (void *)88;
static long (*const read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const read_kernel)(void *to, u32 size, u64 from) = (void *)113;
static long (*const read_user_string)(void *to, u32 size, u64 from) = (void *)114;
static long (*const ring_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static u64 (*const ring_query)(void *ring, u64 what) = (void *)134;
static u64 (*const attach_cookie)(void *ctx) = (void *)174;

#define RING_UNREAD_BYTES 0
#define RING_NO_WAKEUP 1
#define RING_FORCE_WAKEUP 2

/* Keeps the compiler from testing one copy of a value and using another. */
#define PIN(value) asm volatile("" : "+r"(value))
