"""Single-steps real programs on emulated CPUs, and checks the unwinder at every instruction.

`builds` compiles a program, `trace` records its true call stacks, `evaluate` unwinds each step in
each of the `trials`, and `score` grades the results.
"""
