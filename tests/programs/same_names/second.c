#include "spin.h"

__attribute__((noinline)) static void work(void) { SPIN(300) }

void second(void) { work(); }
