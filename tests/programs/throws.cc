// Exceptions pass through traced frames, whose destructors are traced too.
#include <cstdio>
#include <stdexcept>
#include <unistd.h>

#define FRAME __attribute__((noipa))

namespace shop {
int cleaned;
struct Guard {
	FRAME ~Guard() { cleaned++; }
};

FRAME void check(int n)
{
	usleep(3000);
	if (n % 2)
		throw std::runtime_error("odd");
}

FRAME void guarded(int n)
{
	Guard guard;
	check(n);
}

FRAME int attempt(int n)
{
	try {
		guarded(n);
	} catch (const std::runtime_error &) {
		return 1;
	}
	return 0;
}
} // namespace shop

int main()
{
	int caught = 0;
	for (int n = 0; n < 4; n++)
		caught += shop::attempt(n);
	std::printf("%d %d\n", caught, shop::cleaned);
}
