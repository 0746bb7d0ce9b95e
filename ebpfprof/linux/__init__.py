"""The system's interfaces, without policy."""
