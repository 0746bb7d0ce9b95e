"""From copied registers and stack bytes to the chain of callers."""
