"""Plays a run's stored episodes again, and compares them with their records."""
