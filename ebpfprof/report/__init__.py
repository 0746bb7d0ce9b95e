"""Text reports on profiles: rankings, trees, source listings and comparisons.

Start at run.py, which makes the report of `ebpfprof report` and `query` from one or two datasets
(dataset.py). summary.py and outcomes.py compute what is printed after a recording. unique_names.py
distinguishes functions that share a name.
"""
