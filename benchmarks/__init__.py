"""Speed and memory beside TorchRL, cpprb and Stable-Baselines3. Run `python -m benchmarks`."""
