"""Node 18 to 26. `runtime` is a dialect of `runtimes.jit`."""
