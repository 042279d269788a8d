"""The replay buffer, and its writers."""
