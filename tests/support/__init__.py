"""Helpers that tests share. Start with profiler.py, which records, and profiles.py, which reads."""
