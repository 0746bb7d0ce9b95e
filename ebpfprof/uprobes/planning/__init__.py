"""Which functions a file has, and where each is entered and left. Nothing here needs a kernel."""
