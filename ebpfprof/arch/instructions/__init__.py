"""What each CPU's instructions do to a frame. Importing a classifier imports capstone."""
