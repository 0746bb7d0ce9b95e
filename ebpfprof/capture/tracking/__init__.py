"""Makes sure that a process's mappings and cgroup come before its samples. Start at tracker.py."""
