/* Prints what a process inherits. With "signals", it first prints each signal that it gets,
 * and at SIGRTMIN it dies of SIGSEGV. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

static void show(const char *path, const char *const *starts)
{
	char line[8192];
	FILE *file = fopen(path, "r");

	while (fgets(line, sizeof line, file))
		for (const char *const *start = starts; *start; start++)
			if (!strncmp(line, *start, strlen(*start)))
				fputs(line, stdout);
	fclose(file);
}

static void print_signals(void)
{
	sigset_t all;

	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
	puts("ready");
	for (int number; (number = sigwaitinfo(&all, NULL)) != SIGRTMIN;)
		printf("%d\n", number);
	setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
	*(volatile int *)0 = 0;
}

int main(int count, char **arguments)
{
	const char *const all[] = {"", NULL};
	const char *const rows[] = {"Umask", "Uid", "Gid", "Groups", "SigBlk", "SigIgn", "SigPnd",
				    "ShdPnd", "Cap", "NoNewPrivs", "Cpus_allowed:", NULL};

	setlinebuf(stdout);
	if (count > 1 && !strcmp(arguments[1], "signals"))
		print_signals();
	for (char **each = arguments; *each; each++)
		puts(*each);
	for (char **each = environ; *each; each++)
		puts(*each);
	for (int fd = 0; fd < 1024; fd++)
		if (fcntl(fd, F_GETFD) >= 0)
			printf("descriptor %d %o\n", fd, fcntl(fd, F_GETFL));
	show("/proc/self/status", rows);
	show("/proc/self/limits", all);
	show("/proc/self/coredump_filter", all);
	show("/proc/self/oom_score_adj", all);
	show("/proc/self/mounts", all);
	printf("dumpable %d, policy %d, nice %d\n", prctl(PR_GET_DUMPABLE), sched_getscheduler(0),
	       getpriority(PRIO_PROCESS, 0));
	fputs("to standard error\n", stderr);
	return creat("made", 0666) < 0 ? 1 : 7;
}
