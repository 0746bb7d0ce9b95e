"""The live view of `ebpfprof top`."""
