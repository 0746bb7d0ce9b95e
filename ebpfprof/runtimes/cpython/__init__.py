"""CPython 3.8 to 3.14. Start with `runtime`.

BPF lists the Python frames of a sample (bpf/cpython.h), or `remote` does for a blocked thread.
`code_objects` names them, and `runtime` merges them into the native stack trace. `builds` has the
structure offsets of each version.
"""
