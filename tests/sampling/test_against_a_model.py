"""Slices and n-step rows, checked after every kind of write against a plain list of steps."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import replaystore as rs

SETTINGS = settings(max_examples=35, deadline=None, derandomize=True, database=None)


@dataclass
class Step:
    number: int
    done: bool
    follower: "Step | None" = None


class Model:
    def __init__(self, data, **options):
        self.draw, self.envs = data.draw, data.draw(st.sampled_from([1, 1, 3]))
        self.capacity = data.draw(st.integers(1, 60))
        storage = {"type": "tensor", "capacity": self.capacity}
        self.buffer = rs.ReplayBuffer(storage, num_envs=self.envs, seed=0, **options)
        self.other_writer = rs.ReplayBuffer(self.buffer.storage, num_envs=self.envs)
        self.slots, self.tails, self.added, self.numbers = {}, {}, 0, 0

    def new_steps(self, count):
        ends = self.draw(st.lists(st.sampled_from([0] * 6 + [1]), min_size=count, max_size=count))
        self.numbers += count
        return [Step(self.numbers - count + i, bool(done)) for i, done in enumerate(ends)]

    def change(self):
        moves = ["add", "add", "extend", "extend", "assign", "cut", "reload"]
        move = self.draw(st.sampled_from(moves)) if self.slots else "extend"
        writer = self.draw(st.sampled_from([self.buffer] * 3 + [self.other_writer]))
        if move == "assign":
            slots = self.draw(
                st.lists(st.sampled_from(sorted(self.slots)), min_size=1, unique=True)
            )
            for slot, new in zip(slots, self.new_steps(len(slots)), strict=True):
                self.slots[slot].number, self.slots[slot].done = new.number, new.done
            writer[slots] = rows_of([self.slots[slot] for slot in slots], (len(slots),))
        elif move == "cut":
            writer.end_episodes()
            self.tails = {key: tail for key, tail in self.tails.items() if key[0] is not writer}
        elif move == "reload":
            self.buffer.load_state_dict(self.buffer.state_dict())
            self.tails = {}
        else:
            self.write(writer, 1 if move == "add" else self.draw(st.integers(1, 16)))

    def write(self, writer, time):
        new = self.new_steps(time * self.envs)
        for position, step in enumerate(new):
            key = writer, position % self.envs
            if tail := self.tails.pop(key, None):
                tail.follower = step
            if not step.done:
                self.tails[key] = step
            self.slots[self.added % self.capacity] = step
            self.added += 1
        by_env = [step for env in range(self.envs) for step in new[env :: self.envs]]
        writer.extend(rows_of(by_env, (self.envs, time)))

    def runs(self, span):
        """For each live slot, the steps that follow from it, up to `span` of them."""
        live, runs = set(map(id, self.slots.values())), {}
        for slot, step in self.slots.items():
            run = runs[slot] = [step]
            while len(run) < span and not run[-1].done and id(run[-1].follower) in live:
                run.append(run[-1].follower)
        return runs


def rows_of(steps, shape):
    numbers = np.array([step.number for step in steps]).reshape(shape)
    done = np.array([step.done for step in steps]).reshape(*shape, 1)
    return {
        "id": numbers,
        "next": {"id": numbers + 1000, "reward": numbers[..., None] + 1.0, "done": done},
    }


@pytest.mark.parametrize("starts", ["uniform", "prioritized", "without_replacement"])
@SETTINGS
@given(length=st.integers(1, 6), pad=st.booleans(), data=st.data())
def test_slices(starts, length, pad, data):
    model = Model(data, sampler={"type": "slice", "length": length, "pad": pad, "starts": starts})
    for _ in range(8):
        for _ in range(data.draw(st.integers(1, 2))):
            model.change()
        runs = model.runs(length)
        followers = {id(run[1]) for run in model.runs(2).values() if len(run) == 2}
        expected = {
            tuple(step.number for step in run)
            for run in runs.values()
            if len(run) == length or (pad and id(run[0]) not in followers)
        }
        if not expected:
            with pytest.raises(rs.EmptyError):
                model.buffer.sample(1)
            continue
        batch = model.buffer.sample(1000)
        masks = batch["mask"] if pad else np.ones(batch["id"].shape, bool)
        assert (batch["index"] >= 0).tolist() == masks.tolist()
        assert not batch["next"]["reward"][~masks].any()
        windows = np.unique(np.where(masks, batch["id"], -1), axis=0).tolist()
        assert {tuple(n for n in window if n >= 0) for window in windows} == expected
        assert starts != "without_replacement" or len(masks) == len(expected)


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
@SETTINGS
@given(n=st.integers(1, 5), data=st.data())
def test_n_step(sampler, n, data):
    model = Model(data, sampler=sampler, n_step=n, gamma=0.5)
    for _ in range(8):
        model.change()
        batch, runs = model.buffer.sample(60), model.runs(n)
        runs = [runs[slot] for slot in batch["index"]]
        returns = [sum((s.number + 1) * 0.5**k for k, s in enumerate(run)) for run in runs]
        assert batch["id"].tolist() == [run[0].number for run in runs]
        assert batch["next"]["id"].tolist() == [run[-1].number + 1000 for run in runs]
        assert batch["next"]["done"][:, 0].tolist() == [run[-1].done for run in runs]
        assert batch["next"]["reward"][:, 0].tolist() == returns
        assert batch["steps_to_next_obs"][:, 0].tolist() == [len(run) for run in runs]
        assert batch["gamma"][:, 0].tolist() == [0.5 ** len(run) for run in runs]


@SETTINGS
@given(
    capacity=st.sampled_from([1, 5, 300]),
    batches=st.lists(st.integers(0, 200), min_size=1, max_size=6),
    seed=st.integers(0, 99),
)
def test_top_k(capacity, batches, seed):
    def make():
        writer = {"type": "top_k", "key": "score"}
        return rs.ReplayBuffer({"type": "tensor", "capacity": capacity}, writer=writer)

    scores = np.random.default_rng(seed).integers(-40, 40, sum(batches) + 1)
    extended, added = make(), make()
    for rows in np.split(np.arange(len(scores)), np.cumsum(batches)):
        slots = extended.extend({"id": rows, "score": scores[rows]})
        assert slots.tolist() == [added.add({"id": row, "score": scores[row]}) for row in rows]
    kept = extended[:]
    assert sorted(kept["score"]) == sorted(scores)[-capacity:]
    assert kept["score"].tolist() == scores[kept["id"]].tolist()
    assert kept["id"].tolist() == added[:]["id"].tolist()
