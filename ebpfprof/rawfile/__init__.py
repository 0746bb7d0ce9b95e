"""Captures saved to a file, to be unwound later and elsewhere."""
