"""Files of tasks, and files of examples."""

from arl_jax.data.tasks import load_tasks

__all__ = ["load_tasks"]
