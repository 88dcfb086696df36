"""Tasks from a file that end in one graded answer."""
