"""An agent's windows on its own disk. docs/query.md describes the format."""
