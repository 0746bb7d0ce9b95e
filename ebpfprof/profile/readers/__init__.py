"""Reads profiles from any profiler. Start at load.py, which detects the format."""
