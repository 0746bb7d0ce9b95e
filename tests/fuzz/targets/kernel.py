"""Fuzzes the reader of the kernel's BTF."""

from ebpfprof.capture.bpf import kernel_layout
from fuzz.mutations import mutate_bytes
from fuzz.programs import ElfProgram

from support.tools import run

_TYPES = """
typedef int pid_t;
enum state { RUNNING };
struct pid { int level; long numbers[1]; };
struct file { void *f_inode; };
struct mm_struct { const struct { long end_code, start_stack, saved_auxv[4];
                                  struct file *exe_file; }; };
struct task_struct {
    int flags; enum state state; void *stack; struct mm_struct *mm; pid_t pid, tgid; char comm[16];
    struct task_struct *group_leader; struct pid *thread_pid; unsigned other: 1, in_iowait: 1;
    union { int *clear_child_tid; struct { long sas_ss_sp; }; }; struct { long fsbase; } thread;
} task;
struct pid pid; struct file file; struct mm_struct mm;
"""


def btf(scratch):
    built, path = scratch / "types.o", scratch / "btf"
    run("gcc", "-gbtf", "-xc", "-c", "-", "-o", built, input=_TYPES)
    sound = ElfProgram(built).content(".BTF")

    def attempt(dice):
        path.write_bytes(mutate_bytes(dice, sound))
        return kernel_layout.layout_from_btf(str(path))

    return attempt
