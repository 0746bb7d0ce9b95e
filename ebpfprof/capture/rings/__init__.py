"""Reads the kernel's ring buffers.

Samples arrive in one BPF ring. Sideband records (mmap, fork, exec, exit) arrive in a perf ring for
each CPU. Start at ordering.py, which merges the two by time.
"""
