"""An agent's windows on its own disk. docs/formats.md describes the format.

window.py has the types that the agent and queries use. Writing starts at writer.py, and reading at
reader.py.
"""
