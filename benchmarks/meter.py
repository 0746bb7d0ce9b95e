"""meter.py FD SECONDS COMMAND...: runs the command with a time limit, and writes its cost to FD.

This is a separate process, for two reasons. A child's peak memory starts at its parent's size, so
the parent must be small. And perf does not wait for its addr2line processes, so a subreaper must.
"""

import ctypes
import os
import resource
import signal
import sys
import time

PR_SET_CHILD_SUBREAPER = 36


def main(report: str, seconds: str, *command: str) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    start = time.monotonic()
    child = os.posix_spawnp(command[0], command, os.environ, setpgroup=0)
    timed_out, status = False, 0

    def kill(*_: object) -> None:
        nonlocal timed_out
        timed_out = True
        os.killpg(child, signal.SIGKILL)

    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, kill)
    signal.setitimer(signal.ITIMER_REAL, float(seconds))
    try:
        while True:
            pid, wait_status = os.wait()
            status = wait_status if pid == child else status
    except ChildProcessError:
        signal.setitimer(signal.ITIMER_REAL, 0)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = usage.ru_utime + usage.ru_stime
    wall_s = time.monotonic() - start
    os.write(int(report), f"{cpu_s} {wall_s} {usage.ru_maxrss} {timed_out:d}".encode())
    sys.exit(bool(status) and not timed_out)


if __name__ == "__main__":
    main(*sys.argv[1:])
