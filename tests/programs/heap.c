/* heap CASE [COUNT]: each function allocates and keeps what its name says. */
#include "spin.h"
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define ANONYMOUS(size, protection) mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)

static volatile size_t too_much = -1UL << 20;

FRAME void *use(void *block) { return block; }

FRAME void keeps_100(void) { use(malloc(100)); }
FRAME void frees_100(void) { free(use(malloc(100))); }
FRAME void keeps_zeroed_3_by_50(void) { use(calloc(3, 50)); }
FRAME void keeps_grown_10_to_5000(void) { use(realloc(use(malloc(10)), 5000)); }
FRAME void keeps_resized_from_nothing_70(void) { use(realloc(use(NULL), 70)); }
FRAME void keeps_array_4_by_25(void) { use(reallocarray(use(NULL), 4, 25)); }
FRAME void keeps_aligned_256(void) { use(aligned_alloc(64, 256)); }
FRAME void frees_aligned_300(void) { free(use(memalign(128, 300))); }
FRAME void keeps_4_megabytes(void) { use(malloc(4 << 20)); }
FRAME void frees_4_megabytes(void) { free(use(malloc(4 << 20))); }
FRAME void gets_nothing(void) { use(malloc(too_much)), use(ANONYMOUS(1UL << 20, PROT_NONE)); }

FRAME void keeps_30_it_cannot_grow(void)
{
	if (use(realloc(use(malloc(30)), too_much)))
		abort();
}

FRAME void keeps_one_of_two_posix_200(void)
{
	void *first, *second;

	if (posix_memalign(&first, 64, 200) || posix_memalign(&second, 64, 200))
		abort();
	free(use(first)), use(second);
}

FRAME void keeps_3_of_4_pages(void)
{
	munmap((char *)ANONYMOUS(4 * 4096, PROT_READ | PROT_WRITE) + 4096, 4096);
}

FRAME void keeps_remapped_1_to_8_pages(void)
{
	use(mremap(ANONYMOUS(4096, PROT_READ | PROT_WRITE), 4096, 8 * 4096, MREMAP_MAYMOVE));
}

FRAME void *allocates_elsewhere(void *unused) { return use(malloc(900)); }

FRAME void all_kinds(void)
{
	pthread_t thread;
	void *block;

	keeps_100(), frees_100(), keeps_zeroed_3_by_50(), keeps_grown_10_to_5000();
	keeps_resized_from_nothing_70(), keeps_array_4_by_25(), keeps_aligned_256();
	frees_aligned_300(), keeps_4_megabytes(), frees_4_megabytes(), gets_nothing();
	keeps_30_it_cannot_grow(), keeps_one_of_two_posix_200();
	keeps_3_of_4_pages(), keeps_remapped_1_to_8_pages();
	pthread_create(&thread, NULL, allocates_elsewhere, NULL);
	pthread_join(thread, &block);
	free(block);
}

/* Both go through one wrapper at one depth and in strict turns, as would fool a fixed stride. */
FRAME void *wrapper(size_t size) { return use(malloc(size)); }
FRAME void leaks_4096(void) { wrapper(4096); }
FRAME void churns_12288(void) { free(wrapper(12288)); }
FRAME void leaks_20000(void) { use(malloc(20000)); }

int main(int argc, char **argv)
{
	long count = atol(argv[2]);

	CASE("attached") say_ready(), wait_for_go();
	for (long n = 0; n < count; n++) {
		CASE("kinds") all_kinds();
		CASE("attached") keeps_100(), frees_100();
		CASE("flood") frees_100();
		CASE("steady") leaks_4096(), churns_12288(), leaks_20000();
	}
	CASE("attached") say_ready(), wait_for_go();
}
