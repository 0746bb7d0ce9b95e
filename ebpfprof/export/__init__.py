"""Sending windows to servers."""
