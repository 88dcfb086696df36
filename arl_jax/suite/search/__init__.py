"""Questions answered by searching."""
