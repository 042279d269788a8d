import numpy as np


def film(count, shape=(16, 16), seed=0):
    """Distinct frames: a dot moving over a noisy background that never changes."""
    frames = np.repeat(
        np.random.default_rng(seed).integers(0, 200, (1, *shape), np.uint8), count, 0
    )
    flat = frames.reshape(count, -1)
    flat[np.arange(count), np.arange(count) % flat.shape[1]] = 255
    flat[:, :2] = np.arange(count, dtype="<u2").view(np.uint8).reshape(count, 2)
    return frames


def stacked(frames, axis=0, depth=4, ahead=1, join=np.stack):
    """TED rows for one episode, whose first stack repeats its first frame."""
    padded = [frames[0]] * (depth - 1) + list(frames)
    stacks = np.stack([join(padded[t : t + depth], axis) for t in range(len(frames))])
    steps = len(frames) - ahead
    after = {"pixels": stacks[ahead:], "reward": np.ones((steps, 1), np.float32)}
    after["done"] = np.arange(steps)[:, None] == steps - 1
    return {"pixels": stacks[:steps], "next": after}


def part(rows, index):
    return {
        key: part(value, index) if isinstance(value, dict) else value[index]
        for key, value in rows.items()
    }


def assert_same(actual, expected):
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_same(actual[key], value)
        elif key != "index":
            assert actual[key].flags.c_contiguous
            assert (actual[key].dtype, actual[key].shape) == (value.dtype, value.shape), key
            assert actual[key].tobytes() == value.tobytes(), key
