"""The running kernel: its system calls, what it allows, its layout and its code."""
