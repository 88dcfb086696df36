"""Optional features. Each plugs in through a seam, and `run.build` attaches it."""
