"""Formal proof in Coq."""
