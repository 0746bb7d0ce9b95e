"""Attaches the planned probes, and keeps them in each target as it forks and loads code.

Start at `attacher`.
"""
