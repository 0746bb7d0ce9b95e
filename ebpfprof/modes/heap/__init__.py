"""The mode `heap`."""
