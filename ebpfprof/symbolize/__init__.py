"""Turns addresses into function names, source lines and inlined calls.

Start with `symbolizer`. It combines a runtime's own table, the ELF symbols (`symbol_names`) and
DWARF (`dwarf`). `kernel` does the same job for kernel addresses, from /proc/kallsyms.
"""
