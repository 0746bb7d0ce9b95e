#include "spin.h"

namespace shapes {
template <typename T> struct Box {
	FRAME void operator()(T) const { SPIN_FOREVER; }
};

template <typename T> FRAME T measure(T value, const char *)
{
	Box<T>()(value);
	return value;
}
}

int main()
{
	exit_after_ms(200);
	return shapes::measure(1L, "");
}
