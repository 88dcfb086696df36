"""The loop, and what it shows and logs."""
