"""Granite 4.0 350M on public agent tasks, before and after RL."""
