"""Source lines and inlined calls from DWARF 2 to 5, for many addresses in one pass."""
