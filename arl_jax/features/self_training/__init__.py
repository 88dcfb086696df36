"""Training with no given tasks, or with no given answers."""
