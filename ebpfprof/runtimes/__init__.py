"""Language runtimes, which unwind and name the frames that a file's own tables do not describe.

Start with `registry`, which lists them. Each is a folder whose `runtime.py` has a function
`detect` and a subclass of `ebpfprof.unwind.runtime.Runtime`. `manager` keeps the runtimes of each
process, and `context` is their access to that process. `unsupported` covers languages that are
only detected.
"""
