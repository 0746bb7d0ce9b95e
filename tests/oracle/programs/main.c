/* Usage: program SEED [PART...]. The status is the number of wrong results. */

#include <stdlib.h>

#include "oracle.h"

/* Each of these ends in a call, so its return address may lie in the next function. */

KEPT _Noreturn void leave(int status)
{
    exit(status);
}

KEPT _Noreturn void leave_from_frame(int status)
{
    volatile int copies[40];
    for (int i = 0; i < 4; i++)
        copies[i] = status;
    leave(copies[3]);
}

KEPT int leave_unless_negative(int status)
{
    if (status < 0)
        return -status;
    leave_from_frame(status);
}

int main(int argc, char **argv)
{
    int failures = run_shapes(argv[1][0] - '0');
    for (int i = 2; i < argc; i++)
        failures += run_library(argv[i]);
    failures += leave_unless_negative(-argc) != argc;
    return 1 + leave_unless_negative(failures);
}
