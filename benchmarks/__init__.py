"""Speed and memory beside TorchRL and cpprb. Run `python -m benchmarks`."""
