"""Finds source lines and inlined calls in DWARF 2 to 5, for many addresses in one pass.

Start with `resolver`. It finds each address's unit (`ranges`, `units`, `split`), then its line
(`lines`) and its functions (`functions`). `entries` decodes DIEs.

pyelftools loads whole sections and makes an object for every DIE and row. This reader keeps a few
blocks in memory, skips what the addresses do not need, and limits what a crafted file can cost.
The tests compare it with LLVM's.
"""
