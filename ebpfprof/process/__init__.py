"""What each process had mapped, moment by moment."""
