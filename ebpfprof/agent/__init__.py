"""Profiling for months: windows, their labels, their outlets, and the agent's own health."""
