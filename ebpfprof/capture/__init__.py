"""Collects samples and process events from the running kernel, and yields them in time order.

Start at live.py, which connects the parts:

    targets/           which processes are recorded
    bpf/               the BPF programs, their loaders and their maps
    rings/             perf events, ring buffers, and the merge into time order
    tracking/          the mappings and cgroups of processes that perf has not reported
    trigger.py         the interface through which a mode attaches its own BPF programs
    files.py           opens the files that processes have mapped
    kernel_symbols.py  names kernel addresses
    preflight.py       checks that this host and user can record
"""
