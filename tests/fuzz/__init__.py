"""Fuzzes every parser, and the unwinder. Run `python -m fuzz` in tests/; targets/ lists them."""
