"""From a config to models, environments, rollouts and learners."""
