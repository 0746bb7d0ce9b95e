// Spins in the function that names it, for so much CPU time.
#include <time.h>

#define SPIN(ms)                                                      \
    for (clock_t end = clock() + (ms) * 1000; clock() < end;)         \
        for (volatile int turn = 0; turn < 200000; turn = turn + 1) { \
        }
