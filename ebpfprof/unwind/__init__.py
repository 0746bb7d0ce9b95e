"""Finds the chain of callers, from a sample's registers and copied stack.

Start with `unwinder`, which has the loop over frames. Each code address is interned as a site
(`sites`) and gets a rule (`rule`) the first time it is seen. `methods` makes that rule from DWARF
(`dwarf`, `cfi`, `expression`), ARM's tables (`ehabi`), the instructions (`code`, `analysis`) or the
frame pointer. `step` applies it to a `frame`. `audit` is for `ebpfprof check`.
"""
