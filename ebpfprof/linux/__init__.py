"""Thin wrappers for the kernel's interfaces: bpf, perf, BTF, /proc and cgroups. No policy."""
