"""Text reports on profiles: rankings, trees, source listings and comparisons.

`ebpfprof report` and `query` show one dataset (dataset.py) with views.py, and two with
comparison.py. summary.py and outcomes.py compute what is printed after a recording. unique_names.py
distinguishes functions that share a name.
"""
