"""Control groups, v1 and v2: as a target, and as the place in which a sample was taken."""
