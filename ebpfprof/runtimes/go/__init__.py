"""Go 1.18 and later. Start with `runtime`.

`pclntab` and `functions` read the function table of a file, and `unwind` makes rules from it.
`runtime` follows the switches between a goroutine's stack and the system stack, with the facts
about each CPU in `abi`. BPF (bpf/go.h) or `blocked_threads` copies both stacks.
"""
