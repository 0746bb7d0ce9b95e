"""Decides where probes go in a file, from its symbols, code and DWARF.

The planners are `allocators` (heap) and `calls` (trace). Both find functions with `functions`, and
their entries and exits with `sites`.
"""
