"""The replay buffer, its samplers and its writers."""
