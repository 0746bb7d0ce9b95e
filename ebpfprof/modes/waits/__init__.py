"""The modes `offcpu` and `wall`: where threads spend their time off the CPU.

`trigger` runs bpf/switches.c, `threads` reads the threads that stay blocked, and `mode` assigns
their time to stacks.
"""
