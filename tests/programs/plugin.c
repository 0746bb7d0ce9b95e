/* A library that spins in the function -DNAME, which is not exported. */
#include "spin.h"

FRAME void exported_neighbour(void) {}
FRAME static void NAME(void) { SPIN(400000000); }
#ifdef ALLOCATES
void *volatile kept;
FRAME void run(void) { kept = malloc(64 << 20); NAME(); }
#else
FRAME void run(void) { NAME(); }
#endif
