"""Graders: functions that judge what a model wrote. Importing them starts no JAX."""

from arl_jax.graders.maths import math_answer
from arl_jax.graders.sql import sql_match
from arl_jax.graders.text import exact_match, f1

__all__ = ["exact_match", "f1", "math_answer", "sql_match"]
