import pickle

import pytest
import torch
from tensordict import TensorDict

import replaystore as rs
from replaystore_llm import (
    History,
    TopKRewardSelector,
)


def answers(rewards, prompt="p", first=0):
    count = len(rewards)
    return {
        "text": {"prompt": [prompt] * count},
        "id": torch.arange(first, first + count),
        "next": {"reward": torch.tensor(rewards)[:, None], "done": torch.ones(count, 1).bool()},
    }


def ids(rows):
    return [int(row["id"]) for row in rows]


@pytest.mark.parametrize(
    ("rewards", "kept"),
    [([1, 4, 2, 3], [1, 3]), ([1, 1, 1, 0], [0, 1, 2]), ([0, 0, 1, 0], [2]), ([2, 2, 2, 2], [])],
)
def test_which_answers_win(rewards, kept):
    assert ids(TopKRewardSelector(4, 3).select(answers(rewards))) == kept


def test_a_winner_is_written_once():
    selector, buffer = TopKRewardSelector(3, 1), rs.ReplayBuffer({"type": "tensor", "capacity": 9})
    for number, reward in enumerate([1.0, 9.0, 2.0, 3.0, 5.0, 4.0, 7.0]):
        buffer.extend(selector.select(answers([reward], first=number)))
        buffer.extend(selector.select(answers([99.0], prompt=f"other {number}")))
    assert buffer[:]["id"].tolist() == [1, 4]
    assert (selector.waiting, selector.seen) == (8, 14)


def test_trajectories_pass_whole_and_by_their_mean_reward():
    steps = answers([2.0, 2.0, 2.0, 1.0, 4.0, 0.0])
    steps["next"]["done"] = torch.tensor([0, 0, 1, 0, 1, 1]).bool()
    assert ids(TopKRewardSelector(3, 1).select(steps)) == [3, 4]
    grid = TensorDict({"id": steps["id"], "next": steps["next"], "p": torch.zeros(6, 2)}, [6])
    selector = TopKRewardSelector(3, 1, prompt_key="p")
    assert ids(selector.select(grid.reshape(2, 3))) == [3, 4]
    with pytest.raises(rs.SchemaError, match="whole trajectories"):
        selector.select(grid.reshape(3, 2))


def test_bad_steps_change_nothing():
    selector = TopKRewardSelector(3, 1)
    with pytest.raises(rs.SchemaError, match="NaN"):
        selector.select(answers([1.0, float("nan")]))
    with pytest.raises(rs.SchemaError, match="prompt_key"):
        selector.select({"next": answers([1.0])["next"]})
    assert (selector.seen, selector.waiting) == (0, 0)
    with pytest.raises(rs.ConfigError, match="topk_size"):
        TopKRewardSelector(2, 3)


def test_waiting_trajectories_are_in_the_buffers_checkpoint(tmp_path):
    def answer(reward, length):
        prompt = History.from_chats([{"role": "user", "content": "é"}])
        outcome = {"reward": torch.tensor(reward), "done": torch.tensor(True)}
        return [TensorDict({"prompt": prompt, "tokens": torch.arange(length), "next": outcome})]

    selector, resumed = (TopKRewardSelector(3, 1, prompt_key="prompt") for _ in range(2))
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 9}, transform=selector)
    given = answer(5.0, 4)
    buffer.extend(selector.select(given) + selector.select(answer(1.0, 2)))
    given[0]["tokens"].zero_()
    buffer.save(tmp_path)
    buffer = rs.load(tmp_path, transform=resumed)
    assert pickle.loads(pickle.dumps(resumed)).waiting == 2
    buffer.extend(resumed.select(answer(2.0, 3)))
    batch = buffer.sample(1)
    assert (batch["tokens"].tolist(), batch["prompt"].content) == ([[0, 1, 2, 3]], [["é"]])
    with pytest.raises(rs.ConfigError, match="total_dialog_turns"):
        TopKRewardSelector(2, 1, prompt_key="prompt").load_state_dict(selector.state_dict())


def test_writing_past_the_selector_is_noticed():
    buffer = rs.ReplayBuffer("list", transform=TopKRewardSelector(2, 1))
    buffer.extend(answers([1.0, 2.0]))
    with pytest.raises(UserWarning, match="filtered none"):
        buffer.sample(1)
