/* Runs a copy of one of its functions. */
#include "spin.h"
#include <stdio.h>
#include <sys/mman.h>

extern char __start_stencil[], __stop_stencil[];

__attribute__((section("stencil"))) FRAME int t_template(int n) { return 2 * n; }
FRAME int t_stays(int n) { return n + 1; }

int main(void)
{
	void *page = mmap(NULL, 4096, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int (*copy)(int) = memcpy(page, __start_stencil, __stop_stencil - __start_stencil);

	printf("%d\n", copy(t_stays(20)));
}
