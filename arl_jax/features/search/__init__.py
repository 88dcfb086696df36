"""Tree search over turns, and imitation of what it finds."""
