"""Graders (reward functions) that score a model's response. They import no JAX."""

from arl_jax.graders.calls import function_calls
from arl_jax.graders.code import python_tests
from arl_jax.graders.maths import math_answer
from arl_jax.graders.models import judge, reward_model
from arl_jax.graders.sql import sql_match
from arl_jax.graders.text import exact_match, f1

__all__ = [
  "exact_match",
  "f1",
  "function_calls",
  "judge",
  "math_answer",
  "python_tests",
  "reward_model",
  "sql_match",
]
