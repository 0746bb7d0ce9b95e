"""Finds a frame's layout from its function's instructions alone, on any CPU.

`ahead` runs from an address to a return: what the function undoes on the way is its frame.
`behind` runs from the function's start to the address. `analyzer` decides whom to believe.
`survey` runs through a large function once for all its addresses, and `budget` bounds the work.
"""

from ebpfprof.unwind.analysis.analyzer import FrameAnalyzer

__all__ = ["FrameAnalyzer"]
