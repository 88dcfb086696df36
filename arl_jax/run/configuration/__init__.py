"""The one config, and how files and flags become one."""
