"""Software engineering in a git repository."""
