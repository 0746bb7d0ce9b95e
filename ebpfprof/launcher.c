/* The `ebpfprof` command of a compiled install. It runs `ebpfprof-python`, which lies beside it.
 *
 * Python ignores SIGPIPE and SIGXFSZ as it starts, and forgets whether they were ignored already.
 * A launched command has to inherit that, so it is noted here, for capture/launch.py.
 */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#define SCRIPT "ebpfprof-python"

static int if_ignored(int number)
{
	struct sigaction action;

	return !sigaction(number, NULL, &action) && action.sa_handler == SIG_IGN ? number : 0;
}

int main(int count, char **arguments)
{
	char ignored[32], path[PATH_MAX + sizeof SCRIPT];

	(void)count;
	snprintf(ignored, sizeof ignored, "%d %d", if_ignored(SIGPIPE), if_ignored(SIGXFSZ));
	setenv("_EBPFPROF_IGNORED_SIGNALS", ignored, 1);
	if (realpath("/proc/self/exe", path) || realpath((char *)getauxval(AT_EXECFN), path)) {
		strcpy(strrchr(path, '/') + 1, SCRIPT);
		execv(path, arguments);
	}
	fprintf(stderr, "ebpfprof: cannot run " SCRIPT " (%m): keep the two in one folder\n");
	return 1;
}
