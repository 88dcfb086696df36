"""Adapters for third-party simulators and environments."""
