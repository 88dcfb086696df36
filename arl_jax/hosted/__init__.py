"""Environments in plain Python. Importing this starts no JAX backend."""

from arl_jax.errors import ActionError, InfrastructureError
from arl_jax.hosted.base import HostedEnv, Step

__all__ = ["ActionError", "HostedEnv", "InfrastructureError", "Step"]
