"""Reads profiles, whoever made them."""
