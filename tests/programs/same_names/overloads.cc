// `load` has two overloads. `step` is one function, both inlined and called.
#include <string>

#include "spin.h"

__attribute__((noinline)) void load(int ms) { SPIN(ms) }

__attribute__((noinline)) void load(const std::string &text) { SPIN(100 * text.size()) }

__attribute__((always_inline)) static inline void step(int ms) { SPIN(ms) }

void (*volatile call_step)(int) = step;

int main() {
    load(100);
    load(std::string("abc"));
    step(50);
    call_step(50);
}
