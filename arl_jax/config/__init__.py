"""All settings, and how YAML files and flags become a `Config`. It imports no JAX."""
