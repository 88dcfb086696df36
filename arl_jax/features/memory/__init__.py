"""Forgetting, latent memory, and a keyed store that the agent manages."""
