/* lifetimes CASE ARGUMENT...: processes and files that come and go. */
#include "spin.h"
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/filter.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>

extern char **environ;

/* Each program in turn, under one and the same pid. */
static void reuse_pid(char **programs)
{
	for (pid_t pid = 0; *programs; programs++) {
		struct clone_args args = {.exit_signal = SIGCHLD};

		if (pid) {
			args.set_tid = (unsigned long)&pid;
			args.set_tid_size = 1;
		}
		long child = syscall(SYS_clone3, &args, sizeof(args));

		if (child < 0)
			abort();
		if (!child)
			execl(*programs, *programs, NULL);
		pid = wait(NULL);
	}
}

static void run_from_memory(char **command)
{
	int memory = memfd_create("in memory", MFD_CLOEXEC);

	sendfile(memory, open(*command, O_RDONLY), NULL, 1 << 30);
	fexecve(memory, command, environ);
}

FRAME void oddly_named(void)
{
	prctl(PR_SET_NAME, "a b\n\xff\x1b");
	exit_after_ms(200);
	SPIN_FOREVER;
}

/* It is never attached to anything, and is unloaded on return. */
FRAME void runs_bpf(const char *name, void (*when_loaded)(void))
{
	struct bpf_insn code[2002] = {{BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1}};
	union bpf_attr load = {.prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = 2002};
	union bpf_attr run = {};
	char packet[64] = {0};

	for (int i = 1; i <= 2000; i++)
		code[i] = (struct bpf_insn){BPF_ALU64 | BPF_MUL | BPF_K, .imm = 7};
	code[2001] = (struct bpf_insn){BPF_JMP | BPF_EXIT};
	load.insns = (unsigned long)code;
	load.license = (unsigned long)"MIT";
	strcpy(load.prog_name, name);
	run.test.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
	if (when_loaded)
		when_loaded();
	run.test.data_in = (unsigned long)packet;
	run.test.data_size_in = sizeof(packet);
	run.test.repeat = 100000;
	if (syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)))
		abort();
	close(run.test.prog_fd);
}

/* The kernel compiles the filter into code that has no symbol. */
FRAME void is_filtered(void)
{
	static struct sock_filter code[2001];
	struct sock_fprog filter = {2001, code};

	for (int i = 0; i < 2000; i++)
		code[i] = (struct sock_filter)BPF_STMT(i ? BPF_ALU | BPF_MUL : BPF_LD | BPF_ABS, 16);
	code[2000] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		abort();
	exit_after_ms(200);
	for (;;)
		getppid();
}

static void runs_a_filtered_child(void)
{
	say_ready();
	wait_for_go();
	if (!fork())
		is_filtered();
	wait(NULL);
}

/* Far more records of mappings than a ring holds. */
FRAME void maps_often(void)
{
	for (int i = 0; i < 100000; i++)
		munmap(mmap(NULL, 4096, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
}

FRAME void in_child(void) { SPIN(100000000); }
FRAME void in_parent(void) { SPIN(400000000); }

FRAME void forks_briefly(void)
{
	say_ready();
	wait_for_go();
	if (!fork()) {
		in_child();
		_exit(0);
	}
	wait(NULL);
	say_ready();
	wait_for_go();
	in_parent();
	say_ready();
	wait_for_go();
}

int main(int argc, char **argv)
{
	CASE("reuse-pid") reuse_pid(argv + 2);
	CASE("memfd") run_from_memory(argv + 2);
	CASE("brief-child") forks_briefly();
	CASE("seccomp") is_filtered();
	CASE("odd-name") oddly_named();
	CASE("bpf") runs_bpf(argv[2], NULL);
	CASE("bpf-and-seccomp") runs_bpf(argv[2], runs_a_filtered_child);
	CASE("flood") {
		maps_often();
		execv(argv[2], argv + 2);
	}
	return 0;
}
