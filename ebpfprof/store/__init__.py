"""An agent's windows on its own disk. docs/formats.md describes the format."""
