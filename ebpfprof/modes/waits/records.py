"""The probe events and structures of bpf/waits.h."""

from struct import Struct
from typing import Final

RUNNING: Final = 0
RUNNABLE: Final = 1
SLEEPING: Final = 2
IO: Final = 3
CLOSED: Final = 4  # the thread has exited, and its totals did not fit in the ring
STATE_NAMES: Final = ("running", "runnable", "sleeping", "io")

EVENT_WAIT: Final = 1
EVENT_TOTALS: Final = 2
EVENT_THREAD_STATE: Final = 3  # made by Python at the end of a window: TOTALS, then OPEN_WAIT

# The data of each kind of probe event.
WAIT: Final = Struct("<QQQ")  # blocked, runnable, the time in brief waits that it represents
TOTALS: Final = Struct("<8Q")  # by state: all the time, and then that in brief waits
OPEN_WAIT: Final = Struct("<QQQ")  # since when; blocked, runnable

THREAD_TIMES: Final = Struct(f"<16xII8xq{TOTALS.size}sQQQI36x")
WAIT_CONTROL: Final = Struct("<9Q")
MOVE: Final = Struct("<QQ")  # time, pid
BLOCKED_THREAD: Final = Struct("<QQ")  # SP and the thread pointer; a sample follows
IOWAIT_FLAG: Final = Struct("<II")  # offset, mask
PERSONALITY_MARKER: Final = 0x5001A500
CPU_STATE_BYTES: Final = 160
