"""What `trace` reads from DWARF: inlined copies and parameters. Start at `inlining`."""
