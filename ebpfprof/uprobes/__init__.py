"""Uprobes, for the modes `heap` and `trace`.

`planning` decides where probes go in a file, and `attaching` puts them into processes. `specs`
describes what a probe reads. Start at `trigger`, which connects the three.
"""
