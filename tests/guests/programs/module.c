/* An x86_64 kernel module, NAME, that spins in NAME_spins when its parameter `spin` is written.
 * It uses nothing of the kernel, so it needs no headers; Debian's kernels load it as forced. */
#define TEXT_(word) #word
#define TEXT(word) TEXT_(word)
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define IN(name) __attribute__((section(name), used, aligned(8)))

struct {
	long state, list[2];
	char name[56];
	char rest[4096];
} __this_module IN(".gnu.linkonce.this_module") = {.name = TEXT(NAME)};

static const char info[] IN(".modinfo") = "license=Dual MIT/GPL\0name=" TEXT(NAME);

int JOIN(NAME, _spins)(void)
{
	for (volatile int left = 10000000; left; left--)
		;
	return 0;
}

static const struct {
	unsigned flags;
	void *set, *get, *free;
} operations = {.set = JOIN(NAME, _spins)};

static const struct {
	const void *name, *module, *operations;
	short mode;
	signed char level, flags;
	void *argument;
} parameter IN("__param") = {"spin", &__this_module, &operations, 0200, -1};
