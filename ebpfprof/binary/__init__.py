"""Reads ELF files.

Start with `elf` (headers, and reads by offset or address) and `tables` (the unwind tables of one
file). `symbols`, `plt` and `dynamic` find names. `debug_files` and `debuginfod` find separate debug
files. `reader` decodes DWARF's numbers. Any user can craft a file and run it, so every size and
count that comes from a file has a limit.
"""
