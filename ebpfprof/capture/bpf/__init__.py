"""The Python side of the C code in bpf/. Start at programs.py, which creates and loads all."""
