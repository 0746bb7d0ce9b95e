"""From addresses to the names of functions."""
