"""Erlang and Elixir, on the BEAM virtual machine with its JIT.

runtime.py        adds an Erlang process's frames to its scheduler's stack trace
processes.py      what BPF needs to copy that process's stack; the same for a blocked thread
modules.py        finds the module, the function and the line of an address
atoms.py          reads and spells names
machine.py        what must be known of the JIT's code; x86_64.py and arm64.py have that
"""
