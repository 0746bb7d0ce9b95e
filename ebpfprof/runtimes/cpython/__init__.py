"""CPython, from 3.8 on. Start with `runtime`.

BPF lists the Python frames of a sample (bpf/cpython.h), or `remote` does for a blocked thread.
`code_objects` names them. `builds` identifies a build, and `layouts` has its structure offsets.
"""
