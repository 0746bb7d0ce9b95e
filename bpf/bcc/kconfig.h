/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* All that bcc's own prelude takes from the kernel's headers. */
#pragma once

#define CONFIG_BPF_SYSCALL 1
#define PAGE_SIZE 4096
#define LINUX_VERSION_CODE KERNEL_VERSION(5, 10, 0)
#define KERNEL_VERSION(major, minor, patch) ((major) << 16 | (minor) << 8 | (patch))
#define NULL ((void *)0)
#define __aligned_u64 __u64 __attribute__((aligned(8)))
#define __always_inline inline __attribute__((always_inline))

typedef signed char s8, __s8;
typedef short s16, __s16;
typedef int s32, __s32;
typedef long long s64, __s64;
typedef unsigned char u8, __u8;
typedef unsigned short u16, __u16, __be16, __sum16;
typedef unsigned int u32, __u32, __be32, __wsum, uint32_t;
typedef unsigned long long u64, __u64, __be64, uint64_t;
typedef unsigned long size_t, uintptr_t;
typedef _Bool bool;
