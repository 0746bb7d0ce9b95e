"""Each mode has a trigger, which makes BPF send samples, and decides what a sample weighs."""
