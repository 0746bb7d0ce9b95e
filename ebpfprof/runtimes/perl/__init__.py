"""Perl, from 5.28 on. Start with `runtime`.

BPF lists the subs of a sample (bpf/perl.h), or `contexts` does for a blocked thread. `subs` names
them, and `builds` finds the offsets that differ between builds.
"""
