"""`ebpfprof agent`: profiles continuously, in windows.

Start at run.py, which assembles the agent, and loop.py, its main loop. A window gets its labels in
labels.py, and goes to the store and the servers through sinks.py. options.py and config.py make the
settings, and listener.py serves HTTP.
"""
