"""The same stacked frames of a bouncing ball, in three storages."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict

import replaystore as rs

STEPS, SIDE = 500, 84


def screen(time: int) -> torch.Tensor:
    row, column = (abs(time * speed % 160 - 80) for speed in (3, 7))
    pixels = torch.full((1, SIDE, SIDE), 40, dtype=torch.uint8)
    pixels[0, row : row + 4, column : column + 4] = 255
    return pixels


def play() -> Iterator[Any]:
    stack = screen(0).repeat(4, 1, 1)
    for time in range(1, STEPS + 1):
        following = torch.cat([stack[1:], screen(time)])
        yield TensorDict(pixels=stack, next={"pixels": following, "done": time == STEPS})
        stack = following


def main() -> None:
    rows: Any = torch.stack(list(play()))
    print(f"plain: {rows['pixels'].nbytes * 2 // STEPS:,} bytes a transition")
    for name in ("compressed", "frames"):
        storage: Any = rs.make_storage(name, capacity=STEPS)
        buffer = rs.ReplayBuffer(storage, batch_size=32)
        buffer.extend(rows)
        batch = buffer.sample()
        exact = torch.equal(batch["pixels"], rows["pixels"][batch["index"]])
        print(f"{name}: {storage.nbytes // STEPS:,} bytes a transition, exact: {exact}")


if __name__ == "__main__":
    main()
