"""Answers drawn from a profile."""
