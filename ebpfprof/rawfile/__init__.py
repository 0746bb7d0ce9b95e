"""Raw captures: events saved to a file, to be unwound later or elsewhere. Start with layout.py."""
