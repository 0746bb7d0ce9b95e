/*
 * crowd threads|processes|mappings COUNT
 *
 * Makes half of them, says so, and waits for a byte. Then it makes the rest, has each run for the
 * same CPU time, and ends. All exist until then. A profiler that comes in between learns of the
 * first half from /proc, and of the second from the kernel's records.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define TASK_NS 2000000
#define MAPPING_NS 100000
#define TASK_STACK_BYTES (256 << 10)

typedef void spinner(long rounds);

/* Tasks work in turn: all at once, they would leave a profiler no CPU. */
static int may_work[2], has_worked[2], may_end[2];
static spinner **copies;

/* It refers to nothing, so it runs wherever it is mapped. */
static __attribute__((noipa, aligned(64))) void spin(long rounds)
{
	while (rounds--)
		__asm__ volatile("");
}

static long cpu_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void work(spinner *copy, long ns)
{
	for (long end = cpu_ns() + ns; cpu_ns() < end;)
		copy(50000);
}

static void await_byte(int fd)
{
	if (read(fd, &(char){0}, 1) < 0)
		err(1, "read");
}

static void *task(void *unused)
{
	await_byte(may_work[0]);
	work(spin, TASK_NS);
	dprintf(has_worked[1], ".");
	await_byte(may_end[0]);
	return NULL;
}

static void add_thread(int number)
{
	pthread_attr_t attributes;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, TASK_STACK_BYTES);
	if (pthread_create(&(pthread_t){0}, &attributes, task, NULL))
		errx(1, "no room for thread %d", number);
}

static void add_process(int number)
{
	pid_t child = fork();

	if (child < 0)
		err(1, "process %d", number);
	if (!child) {
		close(may_work[1]);
		close(may_end[1]);
		task(NULL);
		_exit(0);
	}
}

/* Of the page of this program's file that holds `spin`. */
static void add_mapping(int number)
{
	extern char __executable_start;
	long page = getpagesize(), offset = (char *)spin - &__executable_start;
	int file = open("/proc/self/exe", O_RDONLY);
	char *copy = mmap(NULL, page, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, offset & -page);

	if (copy == MAP_FAILED)
		err(1, "mapping %d", number);
	close(file);
	copies[number] = (spinner *)(copy + offset % page);
}

int main(int argc, char **argv)
{
	void (*add)(int) = !strcmp(argv[1], "threads")	 ? add_thread :
			   !strcmp(argv[1], "processes") ? add_process :
							   add_mapping;
	int count = atoi(argv[2]);

	copies = calloc(count, sizeof(*copies));
	if (pipe(may_work) || pipe(may_end) || pipe(has_worked))
		err(1, "pipe");
	for (int number = 0; number < count; number++) {
		if (number == count / 2) {
			dprintf(1, "ready\n");
			await_byte(0);
		}
		add(number);
	}
	for (int number = 0; number < count; number++) {
		if (copies[number]) {
			work(copies[number], MAPPING_NS);
		} else {
			dprintf(may_work[1], ".");
			await_byte(has_worked[0]);
		}
	}
	close(may_end[1]);
	while (wait(NULL) > 0)
		;
}
