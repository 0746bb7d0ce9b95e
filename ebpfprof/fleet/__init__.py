"""Where an agent's windows go, and how they are found again."""
