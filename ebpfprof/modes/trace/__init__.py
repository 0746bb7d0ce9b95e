"""`ebpfprof trace`: counts and times calls.

`trigger` attaches the probes of bpf/trace.c. `mode` decodes their hits, `pairing` matches entries
with exits, and `calls` sums up the results.
"""
