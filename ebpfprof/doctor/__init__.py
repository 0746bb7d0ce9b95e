"""The checks of `ebpfprof doctor`. checks.py lists and runs them; other modules implement them."""
