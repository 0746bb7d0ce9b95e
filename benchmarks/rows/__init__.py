"""The rows of speed.py's table. A row is a function from a plan and a folder to figures."""

import os
from typing import NamedTuple

HERTZ = 999
CORES = sorted(os.sched_getaffinity(0))


class Plan(NamedTuple):
    programs: list[str]
    seconds: float  # of the long rows; the others take a share of it
    rounds: int
    jobs: int  # how many single-threaded programs are measured at a time
