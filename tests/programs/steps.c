// Spins in `parse` and then in `render`, for the milliseconds of CPU time that it is given.
#include <stdlib.h>

#include "same_names/spin.h"

__attribute__((noinline)) void parse(long ms) { SPIN(ms) }

__attribute__((noinline, no_icf)) void render(long ms) { SPIN(ms) }

int main(int count, char **arguments) {
    parse(atol(arguments[1]));
    render(atol(arguments[2]));
}
