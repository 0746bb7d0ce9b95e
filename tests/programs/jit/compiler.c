/* compiler map|dump [unread|late]: a minimal JIT compiler. It starts after a byte on stdin. */
#include "../spin.h"
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

#define SLOT 64

/* Calls its second argument, and keeps no frame pointer: sub rsp, 24; call rsi; add rsp, 24; ret */
static const char body[] = "\x48\x83\xec\x18\xff\xd6\x48\x83\xc4\x18\xc3";
static char *code;
static int file, is_dump, readings = -1;

static uint64_t now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void put(const void *data, size_t size)
{
	if (write(file, data, size) != size)
		abort();
}

static void open_file(int is_read)
{
	uint32_t header[10] = {0x4a695444, 1, sizeof header, 62, 0, getpid()};
	char path[64];

	sprintf(path, is_dump ? "jit-%d.dump" : "/tmp/perf-%d.map", getpid());
	file = open(path, O_CREAT | O_TRUNC | O_RDWR, 0644);
	if (is_dump) {
		put(header, sizeof header);
		mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
	} else if (is_read) {
		readings = inotify_init1(IN_NONBLOCK);
		inotify_add_watch(readings, path, IN_ACCESS);
	}
}

/* Returns the size of the record, which the caller must write. */
static size_t compile(int slot, const char *name, char *record)
{
	char *start = memcpy(code + SLOT * slot, body, sizeof body);
	struct {
		uint32_t kind, size;
		uint64_t time;
		uint32_t pid, tid;
		uint64_t address, same_address, bytes, index;
	} load = {0, sizeof load + strlen(name) + 1 + sizeof body, now(CLOCK_MONOTONIC), getpid(),
		  getpid(), (uintptr_t)start, (uintptr_t)start, sizeof body};

	if (!is_dump)
		return sprintf(record, "%p %zx %s\r\n", start, sizeof body, name);
	memcpy(stpcpy(mempcpy(record, &load, sizeof load), name) + 1, body, sizeof body);
	return load.size;
}

#define LEAF(name) \
	FRAME void name(long ms) \
	{ \
		uint64_t end = now(CLOCK_THREAD_CPUTIME_ID) + ms * 1000000; \
		while (now(CLOCK_THREAD_CPUTIME_ID) < end) \
			SPIN(100000); \
	}
LEAF(in_first)
LEAF(in_second)
LEAF(in_halved)
LEAF(in_child)

#define RUN(slot, leaf, ms) ((void (*)(long, void (*)(long)))(code + SLOT * slot))(ms, leaf)

/* A map has no times, so the code goes on running until its reader has caught up. */
#define RUN_UNTIL_READ(slot, leaf) \
	do { \
		char events[4096]; \
		RUN(slot, leaf, 150); \
		for (int left = 3; readings >= 0 && left; left -= read(readings, events, 4096) > 0) \
			RUN(slot, leaf, 5); \
	} while (0)

int main(int argc, char **argv)
{
	char record[256];
	size_t size;

	is_dump = !strcmp(argv[1], "dump");
	code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	open_file(argc == 2);
	put(record, compile(0, "first one", record));
	say_ready();
	wait_for_go();
	if (argc > 2 && !strcmp(argv[2], "late")) {
		size = compile(1, "second", record);
		RUN(1, in_second, 100);
		usleep(300000); /* so that its samples are read first, most likely */
		put(record, size);
		say_ready();
		pause();
	}
	RUN_UNTIL_READ(0, in_first);

	put(record, compile(0, "second", record));
	RUN_UNTIL_READ(0, in_second);

	size = compile(1, "written in halves", record);
	put(record, size - 8);
	RUN(1, in_halved, 150);
	put(record + size - 8, 8);
	RUN_UNTIL_READ(1, in_halved);

	if (!fork()) {
		RUN(0, in_child, 150);
		_exit(0);
	}
	wait(NULL);
}
