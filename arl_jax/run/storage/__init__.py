"""A run's folder, and all that is kept in it."""
