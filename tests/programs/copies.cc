// Inlined copies whose names take their scopes, a symbol or template arguments.
static volatile long sink;

namespace shop {
struct Cart {
	long total;
	void add(int price) { total += price, sink = total; }
};
template <typename T> T twice(T n) { sink = n; return 2 * n; }
namespace {
void note(int n) { sink -= n; }
}
}

int main(int argc, char **)
{
	shop::Cart cart{0};

	for (int n = 0; n < 20 * argc; n++)
		cart.add(n);
	for (int n = 0; n < 7 * argc; n++)
		shop::note(shop::twice(n));
	for (long n = 0; n < 9 * argc; n++)
		shop::twice(n);
}
