"""Stores a fleet's windows in ClickHouse, with SQL that works on 18.16 and on current versions.

schema.py has the tables, encoding.py turns a window into rows, writer.py inserts them, and
reader.py answers queries.
"""
