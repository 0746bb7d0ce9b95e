"""Uprobes: attaching them, and keeping them in every target as it forks and loads code."""
