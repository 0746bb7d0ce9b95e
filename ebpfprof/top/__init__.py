"""The live view of `ebpfprof top`. Start at app.py.

    sampler ──► history, totals ──► state ◄── keys
                                      │
                                    layout ──► screen, or plain tables in app

Only `sampler` uses the kernel, and only `screen` uses curses.
"""
