/* moves_text part|all|other: replaces code with anonymous memory, as loaders for huge pages do. */
#include "spin.h"
#include <stdint.h>
#include <sys/mman.h>

#define MOVED FRAME __attribute__((section("moved"), aligned(4096)))
#define PAGE_OF(address) ((char *)((uintptr_t)(address) & -4096))

extern char __start_moved[], __stop_moved[], _init[], etext[];

MOVED void leaf(void) { SPIN(100000); }
MOVED void middle(void) { leaf(); }
MOVED void outer(void) { for (;;) middle(); }

int main(int argc, char **argv)
{
	char *start = __start_moved, *end = __stop_moved;

	CASE("all") start = PAGE_OF(_init), end = etext;
	CASE("other") start = (char *)outer, end = start + 1;

	size_t size = PAGE_OF(end + 4095) - start;
	char *copy = mmap(NULL, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memcpy(copy, start, size);
	CASE("other") memcpy(copy, "\x90\xeb\xfd", 3); /* nop; jmp back */
	if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED ||
	    mprotect(start, size, PROT_READ | PROT_EXEC))
		abort();
	say_ready();
	if (argc > 2)
		exit_after_ms(atol(argv[2]));
	outer();
}
