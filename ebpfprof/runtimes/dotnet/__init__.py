""".NET 8 and later, read from CoreCLR's memory. Start with `runtime`.

An address leads through `code_map` or `ready_to_run` to a method's code and its MethodDesc.
`methods` names that, from an `assembly`'s `metadata`. `unwind_info` gives the frame's layout, and
`il_offsets` and `pdb` give the line. `collectible` watches code that can be freed.
`hijack` finds the one native frame whose CFI is wrong.

`perf_map` and `frames` serve where the memory cannot be read.
"""
