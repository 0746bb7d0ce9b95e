"""Calls: their counts, their times and how they nest."""
