// Each function allocates and keeps what its name says, ten times.
#include <new>

#define FRAME extern "C" __attribute__((noipa))

struct Thing { char bytes[120]; };
struct alignas(128) Aligned { char bytes[384]; };
static volatile unsigned long too_much = -1UL >> 2;

template <class T> __attribute__((noipa)) T *use(T *block) { return block; }

FRAME void keeps_120() { use(new Thing); }
FRAME void deletes_120() { delete use(new Thing); }
FRAME void keeps_array_500() { use(new char[500]); }
FRAME void deletes_array_500() { delete[] use(new char[500]); }
FRAME void keeps_nothrow_120() { use(new (std::nothrow) Thing); }
FRAME void deletes_aligned_384() { delete use(new Aligned); }
FRAME void keeps_deeper_120() { keeps_120(); }

FRAME void is_refused()
{
	try {
		use(new char[too_much]);
	} catch (const std::bad_alloc &) {
	}
}

int main()
{
	for (int n = 0; n < 10; n++) {
		deletes_120(), keeps_array_500(), deletes_array_500(), keeps_nothrow_120();
		deletes_aligned_384(), is_refused(), keeps_deeper_120();
	}
}
