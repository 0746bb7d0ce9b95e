"""Drivers that feed the pipeline: a recording, a run cut into windows, and a replay."""
