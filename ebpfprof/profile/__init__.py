"""The profile model, and its file formats.

Start at model.py. formats.py chooses a writer (pprof.py, folded.py or flamegraph/) by a file's
ending, and readers/ loads profiles. stacks.py has the passes over all frames that they share.
"""
