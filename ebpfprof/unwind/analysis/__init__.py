"""Finds a frame's layout from its function's instructions alone, on any CPU.

`ahead` runs from an address to a return: what the function undoes on the way is its frame.
`behind` runs from the function's start to the address. `analyzer` decides whom to believe.
"""

from ebpfprof.unwind.analysis.analyzer import FrameAnalyzer

__all__ = ["FrameAnalyzer"]
