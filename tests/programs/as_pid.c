/* as_pid PID COMMAND [ARG]...: leaves the command running, under that number. */
#include <linux/sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	pid_t pid = atoi(argv[1]);
	struct clone_args wish = {.exit_signal = SIGCHLD, .set_tid = (size_t)&pid, .set_tid_size = 1};
	long child = syscall(SYS_clone3, &wish, sizeof(wish));

	if (child > 0)
		return 0;
	if (child == 0)
		execvp(argv[2], argv + 2);
	perror(argv[2]);
	return 1;
}
