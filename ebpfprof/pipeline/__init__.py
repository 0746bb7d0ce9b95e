"""From a capture's events to a profile. Start with `Pipeline` in loop.py."""
