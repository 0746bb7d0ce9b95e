"""Uprobes: planning where they go, and attaching them."""
