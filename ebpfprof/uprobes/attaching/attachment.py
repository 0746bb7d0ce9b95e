"""One file's probes in one process, or why they are not there."""

import time
from typing import NamedTuple

from ebpfprof.linux import procfs
from ebpfprof.uprobes.attaching.files import ProbedFile
from ebpfprof.uprobes.attaching.links import Cookies, Links, TooManyProbesError

GONE = "the process ended first"
TOO_MANY_CURE = "choose fewer functions or processes"


class Attachment(NamedTuple):
    descriptors: list[int]
    since: int
    failure: str = ""
    cure: str = ""
    is_partial: bool = False  # as in a pause


_LEADERLESS = Attachment(
    [],
    0,
    "the kernel ties probes to a main thread, and that has exited",
    "start the program under ebpfprof",
)


def attach(links: Links, pid: int, file: ProbedFile, cookies: Cookies) -> Attachment:
    try:
        descriptors = links.attach(file.fd, pid, cookies) if cookies else []
        now = time.monotonic_ns()
        if not procfs.is_leaderless(pid):
            return Attachment(descriptors, now, is_partial=len(cookies) < len(file.cookies))
        links.detach(descriptors)
        return _LEADERLESS
    except ProcessLookupError:
        return _LEADERLESS if procfs.is_leaderless(pid) else Attachment([], 0, GONE)
    except TooManyProbesError as error:
        return Attachment([], 0, str(error), TOO_MANY_CURE)
    except OSError as error:
        is_denied = isinstance(error, PermissionError)
        cure = "run with sudo" if is_denied else "try a copy on a local file system"
        failure = f"the kernel refused to probe {file.path} ({error.strerror})"
        return Attachment([], 0, failure, cure)
