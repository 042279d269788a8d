"""Every kind of space, and every form that an action comes in."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

import replaystore as rs
from replaystore_gymnasium import record

BOX = spaces.Box(-1, 1, (2,), np.float32)
NESTED = spaces.Dict(
    {
        "image": spaces.Box(0, 255, (2, 3), np.uint8),
        "next": spaces.Tuple(
            [spaces.Discrete(5, start=-2), spaces.Dict({"a/b": BOX, "shape": spaces.Text(8)})]
        ),
        "bits": spaces.MultiBinary([2, 2]),
        "choices": spaces.MultiDiscrete([3, 4]),
        "scalar": spaces.Box(0, 1, (), np.float64),
        "mask": spaces.Box(0, 1, (2,), bool),
        "depth": spaces.Box(0, 60000, (1,), np.uint16),
    }
)
SPACES = {
    "nested": NESTED,
    "text": spaces.Text(6, min_length=0),
    "tuple": spaces.Tuple([BOX, spaces.Text(3), spaces.MultiBinary(3)]),
    "integer keys": spaces.Dict({1: BOX, 2: spaces.Discrete(3)}),
}


class Echo(gym.Env):
    """Observes its last action, for three steps."""

    def __init__(self, space):
        self.observation_space, self.action_space = deepcopy(space), deepcopy(space)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return action, 0, self.time == 3, False, {}


def assert_stored(stored, value, space):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = list(space.keys() if isinstance(space, spaces.Dict) else range(len(space)))
        assert set(stored.keys()) == set(map(str, keys))
        for key in keys:
            assert_stored(stored[str(key)], value[key], space[key])
    elif isinstance(space, spaces.Text):
        assert stored == value
    else:
        np.testing.assert_array_equal(stored.numpy(), np.asarray(value, space.dtype), strict=True)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_single_environment_through_a_checkpoint(space, make_buffer, tmp_path):
    env = record(Echo(space), buffer := make_buffer())
    values = [env.reset()[0], *(env.action_space.sample() for _ in range(3))]
    for action in values[1:]:
        env.step(action)
    buffer.save(tmp_path)
    (loaded := make_buffer()).load(tmp_path)
    for time in range(3):
        assert_stored(loaded[time]["observation"], values[time], space)
        assert_stored(loaded[time]["action"], values[time + 1], space)
        assert_stored(loaded[time]["next", "observation"], values[time + 1], space)


@pytest.mark.parametrize(
    ("space", "kind"),
    [*((space, "sync") for space in SPACES.values()), (NESTED, "piped")],
    ids=[*SPACES, "nested, from workers"],
)
@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
@pytest.mark.filterwarnings("ignore:A final observation equals")  # Two random bits often do.
def test_vector_environment(space, mode, kind, vectorize, make_buffer):
    envs = record(vectorize([Echo(space), Echo(space)], kind, mode), buffer := make_buffer(2))
    envs.action_space.seed(0)
    observations, _ = envs.reset()
    expected, resetting = [], np.zeros(2, bool)
    for step in range(8):
        actions = envs.action_space.sample()
        befores = iterate(envs.observation_space, observations)
        pairs = zip(befores, iterate(envs.action_space, actions), strict=True)
        expected += [pair for pair, skip in zip(pairs, resetting, strict=True) if not skip]
        observations, _, done, _, _ = envs.step(actions)
        resetting = done & (mode is AutoresetMode.NEXT_STEP)
        if step == 0 or (mode is AutoresetMode.DISABLED and done.any()):
            mask = done if step else np.array([True, False])
            observations, _ = envs.reset(options={"reset_mask": mask})
    assert len(buffer) == len(expected)
    for slot, (before, action) in enumerate(expected):
        assert_stored(buffer[slot]["observation"], before, space)
        assert_stored(buffer[slot]["action"], action, space)
        assert_stored(buffer[slot]["next", "observation"], action, space)


def test_nested_spaces_in_shared_memory(vectorize, make_buffer):
    space = spaces.Dict({"pair": spaces.Tuple([BOX, spaces.Discrete(9)])})
    inner = vectorize([Echo(space), Echo(space)], "async", AutoresetMode.SAME_STEP, copy=False)
    envs = record(inner, buffer := make_buffer(2))
    envs.reset()
    for _ in range(4):
        envs.step(envs.action_space.sample())
    assert len(buffer) == 8
    assert (buffer[:]["next", "observation"] == buffer[:]["action"]).all()
    assert (buffer[2:6]["observation"] == buffer[:4]["action"]).all()


def test_text_in_shared_memory_is_refused(vectorize, make_buffer):
    envs = vectorize([Echo(SPACES["tuple"])], "async", AutoresetMode.NEXT_STEP)
    with pytest.raises(rs.ConfigError, match="shared_memory=False"):
        record(envs, make_buffer(1))


def test_blackjack_has_a_tuple_of_python_ints(make_buffer):
    env = record(gym.make("Blackjack-v1"), buffer := make_buffer())
    observation, _ = env.reset(seed=0)
    env.step(0)
    assert_stored(buffer[0]["observation"], observation, env.observation_space)


def test_discrete_actions_in_any_form(counter, make_buffer):
    actions = [True, 2, np.int8(3), np.array([4]), torch.tensor(5), torch.tensor([[6]]), 7.0, [8]]
    env = record(counter(100), buffer := make_buffer())
    env.reset()
    for action in actions:
        env.step(action)
    torch.testing.assert_close(buffer[:]["action"], torch.arange(1, 9))


def test_continuous_values_in_any_form(make_buffer):
    actions = [
        [0, 1],
        (0.1, 0.2),
        np.array([0.1, 0.2]),
        np.array([[0.2, 0.1]], np.float32)[:, ::-1],
        torch.tensor([0.1, 0.2], requires_grad=True),
        [torch.tensor(0.1, requires_grad=True), 0.2],
        torch.tensor([0, 1], dtype=torch.bfloat16),
    ]
    env = record(Echo(BOX), buffer := make_buffer())
    for action in actions:
        env.reset()
        assert env.step(action)[0] is action
    expected = torch.tensor([[0, 1], *[[0.1, 0.2]] * 5, [0, 1]])
    for key in ("action", ("next", "observation")):
        torch.testing.assert_close(buffer[:][key], expected, rtol=0, atol=0)


def test_vector_actions_in_any_form(make_buffer):
    envs = record(gym.make_vec("Pendulum-v1", 2), buffer := make_buffer(2))
    envs.reset(seed=0)
    for actions in ([[0], [1]], np.array([[0.1], [0.2]]), [np.ones(1), np.zeros(1, np.float32)]):
        envs.step(actions)
    expected = torch.tensor([[0], [1], [0.1], [0.2], [1], [0]])
    torch.testing.assert_close(buffer[:]["action"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (spaces.Discrete(3), 1.5, "holds 1.5, which does not fit int64"),
        (spaces.Discrete(3), float("nan"), "holds nan"),
        (spaces.Discrete(3), None, "must be real numbers"),
        (spaces.Box(0, 255, (1,), np.uint8), [300], "holds 300, which does not fit uint8"),
        (BOX, [1e300, 0], "does not fit float32"),
        (BOX, 0.5, r"must have shape \(2,\), not \(\)"),
        (BOX, [[1], [1, 2]], "must be real numbers"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), "must have shape"),
        (spaces.Text(3), 3, "must be a string"),
        (spaces.Dict({"a": BOX}), {"a": [0, 0], "b": 1}, r"must have the entries \['a'\]"),
        (spaces.Tuple([BOX, BOX]), ([0, 0],), r"must have the entries \[0, 1\]"),
        (spaces.Dict({"a": spaces.Tuple([BOX])}), {"a": ([0],)}, r"action\['a'\]\[0\]"),
    ],
)
def test_an_unfit_action_is_refused_before_the_step(space, action, message, make_buffer):
    env = record(Echo(space), buffer := make_buffer())
    env.reset()
    with pytest.raises(rs.SchemaError, match=message):
        env.step(action)
    env.step(space.sample())
    assert (len(buffer), env.unwrapped.time) == (1, 1)


@pytest.mark.parametrize(
    "space",
    [spaces.Sequence(BOX), spaces.Graph(BOX, None), spaces.OneOf([BOX, BOX]), gym.Space()],
    ids=lambda space: type(space).__name__,
)
def test_a_space_that_cannot_be_stored_is_refused_at_once(space, make_buffer):
    with pytest.raises(rs.SchemaError, match=r"Cannot record the observation\['odd'\]"):
        record(Echo(spaces.Dict({"odd": space, "box": BOX})), make_buffer())


def test_keys_that_would_collide_are_refused(make_buffer):
    with pytest.raises(rs.SchemaError, match="spelt alike"):
        record(Echo(spaces.Dict([(1, BOX), ("1", BOX)])), make_buffer())
