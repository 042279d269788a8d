"""Ape-X on CartPole: Ray actors collect into a sharded prioritized buffer while a learner trains.

    python examples/apex.py [--actors 2] [--shards 2] [--rounds 150] [--checkpoint runs/apex]

It starts two Ray nodes on this machine. To use a cluster of your own, call `ray.init` and `train`.
"""

import argparse
import copy
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn

import replaystore as rs
from replaystore_ray.testing import local_cluster

GAMMA, STEPS, UPDATES = 0.98, 200, 25


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )


def td_error(online: Any, target: Any, rows: Any, discount: Any) -> torch.Tensor:
    """Double Q-learning's error for each row."""
    after = rows["next"]
    with torch.no_grad():
        best = online(after["observation"]).argmax(1, keepdim=True)
        future = target(after["observation"]).gather(1, best) * ~after["terminated"]
    value = online(rows["observation"]).gather(1, rows["action"])
    error: torch.Tensor = after["reward"] + discount * future - value
    return error.squeeze(1)


class Collector:
    def __init__(self, buffer: rs.ReplayBuffer, seed: int, epsilon: float) -> None:
        torch.set_num_threads(1)
        self.buffer, self.epsilon, self.rng = buffer, epsilon, np.random.default_rng(seed)
        self.env, self.policy = gym.make("CartPole-v1"), network()
        self.observation, self.score = self.env.reset(seed=seed)[0], 0.0

    @torch.no_grad()
    def collect(self, weights: dict[str, Any]) -> list[float]:
        """Add some steps with their first priorities, and give the finished episodes' returns."""
        self.policy.load_state_dict(weights)
        steps, returns = [], []
        for _ in range(STEPS):
            action = int(self.policy(torch.tensor(self.observation)).argmax())
            if self.rng.random() < self.epsilon:
                action = int(self.rng.integers(2))
            following, reward, terminated, truncated, _ = self.env.step(action)
            done = terminated or truncated
            steps.append((self.observation, [action], following, [reward], [terminated], [done]))
            self.observation, self.score = following, self.score + float(reward)
            if done:
                returns.append(self.score)
                self.observation, self.score = self.env.reset()[0], 0.0
        seen, acted, led_to, earned, fell, ended = map(
            torch.tensor, map(np.array, zip(*steps, strict=True))
        )
        after = {"observation": led_to, "reward": earned.float(), "terminated": fell, "done": ended}
        rows = {"observation": seen, "action": acted, "next": after}
        tickets = self.buffer.extend(rows)
        self.buffer.update_priority(tickets, td_error(self.policy, self.policy, rows, GAMMA).abs())
        return returns


def train(actors: int, shards: int, rounds: int, checkpoint: Any) -> list[float]:
    """Return the collectors' mean return in each round in which an episode ended."""
    torch.manual_seed(0)
    online, history = network(), []
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 2e-3)
    storage = {"type": "ray", "shards": shards, "capacity": 100_000}
    with rs.ReplayBuffer(
        storage, sampler="prioritized", n_step=3, gamma=GAMMA, batch_size=128, seed=0
    ) as buffer:
        remote: Any = ray.remote(Collector)
        collectors = [remote.remote(buffer, i, 0.3 ** (1 + i / actors)) for i in range(actors)]
        for number in range(rounds):
            running = [collector.collect.remote(online.state_dict()) for collector in collectors]
            for _ in range(UPDATES if number else 0):
                batch = buffer.sample()
                error = td_error(online, target, batch, batch["gamma"])
                optimizer.zero_grad()
                torch.autograd.backward((batch["priority_weight"] * error**2).mean())
                optimizer.step()
                buffer.update_priority(batch, error.detach().abs())
            target.load_state_dict(online.state_dict())
            if returns := [score for scores in ray.get(running) for score in scores]:
                history.append(float(np.mean(returns)))
            if number % 10 == 9 or number == rounds - 1:
                buffer.save(checkpoint)  # Which a killed shard comes back from.
                print(f"round {number + 1}: {len(buffer)} rows, return {np.mean(history[-5:]):.0f}")
        for collector in collectors:
            ray.kill(collector)
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option, default in (("actors", 2), ("shards", 2), ("rounds", 150)):
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--checkpoint", default="runs/apex")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with local_cluster(nodes=2, cpus=arguments.actors):
        train(**vars(arguments))
