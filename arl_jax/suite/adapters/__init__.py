"""Other projects' simulators and environments."""
