"""The mode `heap`: allocated memory and memory in use.

`trigger` attaches the probes of bpf/heap.c, and `mode` follows the sampled blocks.
"""
