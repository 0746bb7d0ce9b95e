"""Sends windows to Pyroscope, Parca, OTLP and ClickHouse servers.

Start at pusher.py. An exporter (exporter.py, and one module for each kind of server) encodes a
window as batches, which wait in the spool until a sender delivers them. Metrics and file names call
a batch a parcel.
"""
