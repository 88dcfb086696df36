"""Opens the models, and fits each kind of environment to a config."""
