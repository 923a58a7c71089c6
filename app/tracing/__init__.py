"""Following one request: its ID, its line in the log, and its spans."""
