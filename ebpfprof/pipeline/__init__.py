"""Counts distinct stacks as they come, and names each address once at the end."""
