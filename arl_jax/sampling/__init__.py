"""Sampling from the policy: the action space, the KV cache, prefill and generation."""
