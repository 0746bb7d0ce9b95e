"""The public API. It does not change the state of the process that calls it.

`record` is in recordings.py, and runs helper.py in a child process through link.py. `Profile` is
in profiles.py, and `Unwinder` in unwinder.py.
"""
