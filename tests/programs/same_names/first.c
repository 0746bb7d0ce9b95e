#include "spin.h"

__attribute__((noinline)) static void work(void) { SPIN(100) }

void first(void) { work(); }
