"""Finds a frame's layout from its function's instructions alone, on any CPU.

Start with `analyzer`, which combines two approaches. `to_exit` runs from the address to a return:
what the function undoes on the way is its frame. `from_entry` runs from the function's start to
the address. Both use `search` to follow control flow, and `machine` to track values.
"""

from ebpfprof.unwind.analysis.analyzer import FrameAnalyzer

__all__ = ["FrameAnalyzer"]
