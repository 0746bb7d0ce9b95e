"""A whole-stack profiler for Linux: BPF copies the stacks, Python unwinds them."""

__version__ = "0.1.0"
