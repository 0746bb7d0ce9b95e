"""`ebpfprof query`: reports on the windows in a store or in ClickHouse.

times.py parses the range, sources.py opens the source, and dataset.py presents a selection of
windows to the `report` package.
"""
