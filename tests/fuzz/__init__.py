"""Damaged and crafted input for every parser, and for the walk."""
