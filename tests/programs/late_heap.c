/* late_heap CASE: allocates, says that it is ready, and changes its blocks once it may go on. */
#include "spin.h"
#include <pthread.h>
#include <sys/mman.h>

#define KB 1024
#define MB (1024 * KB)
#define SMALL_BLOCKS 4000
#define MAP(at, size, protection, flags) \
	mmap(at, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0)
#define WRITABLE(size) MAP(NULL, size, PROT_READ | PROT_WRITE, 0)

static char *volatile buffer, *volatile mapping, *volatile small[SMALL_BLOCKS], *volatile sink;

static void step(void) { say_ready(), wait_for_go(); }

FRAME void resizes_old_buffer(void)
{
	for (int more = 1; more <= 3; more++)
		buffer = realloc(buffer, (64 + more) * MB);
}

FRAME void resizes_old_small_blocks(void)
{
	for (int round = 1; round <= 2; round++)
		for (int n = 0; n < SMALL_BLOCKS; n++)
			small[n] = realloc(small[n], 4000 + 48 * round);
}

FRAME void resizes_new_small_blocks(void)
{
	for (int n = 0; n < SMALL_BLOCKS; n++) {
		sink = malloc(100);
		sink = realloc(sink, 4096);
	}
}

FRAME void resizes_new_block(void)
{
	sink = malloc(100);
	sink = realloc(sink, 8 * MB);
}

/* Of 32 old and 4 new megabytes, it gives back one of each. */
FRAME void remaps_old_mapping(void)
{
	mapping = mremap(mapping, 32 * MB, 34 * MB, MREMAP_MAYMOVE);
	mapping = mremap(mapping, 34 * MB, 36 * MB, MREMAP_MAYMOVE);
	munmap(mapping + 31 * MB, 2 * MB);
}

FRAME void remaps_new_mapping(void) { sink = mremap(WRITABLE(4 * KB), 4 * KB, 2 * MB, MREMAP_MAYMOVE); }

/* As allocators give memory back and keep the addresses. */
FRAME void maps_over_3_of_4(void) { sink = MAP(WRITABLE(4 * MB), 3 * MB, PROT_NONE, MAP_FIXED); }

FRAME void fails_to_unmap(void) { munmap((char *)WRITABLE(MB) + 1, MB); }

FRAME void frees_later(void) { buffer = malloc(8 * MB); }

/* They fill the three quarters of the ring that samples may have. */
FRAME void sends_large_samples(void)
{
	volatile char ballast[256 * KB];

	memset((char *)ballast, 1, sizeof(ballast));
	for (int n = 0; n < 128; n++)
		munmap(WRITABLE(MB), MB);
	spins += ballast[0];
}

static void *free_without_main_thread(void *unused)
{
	step();
	free(buffer);
	return NULL;
}

int main(int argc, char **argv)
{
	CASE("resize") {
		buffer = malloc(64 * MB), mapping = WRITABLE(32 * MB);
		for (int n = 0; n < SMALL_BLOCKS; n++)
			small[n] = malloc(4000);
		step();
		resizes_old_buffer(), resizes_old_small_blocks(), remaps_old_mapping();
		resizes_new_block(), resizes_new_small_blocks(), remaps_new_mapping();
		maps_over_3_of_4(), fails_to_unmap();
	}
	CASE("flood") {
		step();
		frees_later();
		sends_large_samples();
		for (int n = atoi(argv[2]); n; n--) /* each sends a note */
			munmap(NULL, 0);
		free(buffer);
		step();
	}
	CASE("leaderless") {
		pthread_t thread;

		step();
		frees_later();
		pthread_create(&thread, NULL, free_without_main_thread, NULL);
		pthread_exit(NULL);
	}
	return 0;
}
