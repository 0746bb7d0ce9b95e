"""What each process has mapped, at the time of the current sample.

Start at table.py. It holds an address space (space.py) for each process, and their mappings lead
to images (images.py), which processes share.
"""
