#include "inlined.h"

#define METHOD __attribute__((always_inline))

namespace shapes {
template <typename T> struct Box {
	METHOD void turn(T) const { innermost(); }
};

namespace {
template <typename T> struct Private {
	METHOD void turn() { Box<T>().turn(1); }
};
}

FRAME void measure(int)
{
	[]() METHOD { Private<unsigned long>().turn(); }();
}
}

int main()
{
	exit_after_ms(80);
	auto apart = []() __attribute__((noinline)) { shapes::measure(spins); };
	apart();
}
