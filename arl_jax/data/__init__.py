"""Reads datasets: tasks for RL, and examples for the offline stages."""

from arl_jax.data.tasks import load_tasks

__all__ = ["load_tasks"]
