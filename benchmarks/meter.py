"""meter.py FD SECONDS COMMAND...: runs it for at most so long, and writes to FD what it has cost.

A process of its own, for two reasons. A child's peak memory starts at its parent's size, so the
parent has to be small. And perf does not wait for its addr2line processes, so they need adopting.
"""

import ctypes
import os
import resource
import signal
import sys

PR_SET_CHILD_SUBREAPER = 36


def main(report: str, seconds: str, *command: str) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = os.posix_spawnp(command[0], command, os.environ, setpgroup=0)
    was_cut, status = False, 0

    def cut(*_: object) -> None:
        nonlocal was_cut
        was_cut = True
        os.killpg(child, signal.SIGKILL)

    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, cut)
    signal.setitimer(signal.ITIMER_REAL, float(seconds))
    try:
        while True:
            pid, ending = os.wait()
            status = ending if pid == child else status
    except ChildProcessError:
        signal.setitimer(signal.ITIMER_REAL, 0)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = usage.ru_utime + usage.ru_stime
    os.write(int(report), f"{cpu_s} {usage.ru_maxrss} {was_cut:d}".encode())
    sys.exit(bool(status) and not was_cut)


if __name__ == "__main__":
    main(*sys.argv[1:])
