"""The model of a profile, and its file formats."""
