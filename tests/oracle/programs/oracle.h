#pragma once

/* One binary carries both tables, so that one run of it can check each. */
__asm__(".cfi_sections .eh_frame, .debug_frame");

/* External linkage as well keeps a function's name and calling convention. */
#define KEPT __attribute__((noinline))

/* Hides a value from the optimiser, and makes the memory that it points to matter. */
#define OPAQUE(value) __asm__ volatile("" : "+r"(value) : : "memory")

#define COUNT(array) (sizeof(array) / sizeof *(array))

int run_shapes(int seed);
int run_library(const char *part);
