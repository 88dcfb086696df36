"""The training loop, its logging and its monitors."""
