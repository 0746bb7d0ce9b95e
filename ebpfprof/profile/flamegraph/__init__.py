"""Profiles to look at: the flame graphs, and speedscope's format."""
