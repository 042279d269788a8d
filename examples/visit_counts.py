"""Count-based exploration: walkers on a grid each move to the neighbour that was visited least."""

import tempfile
from typing import Any

import torch
from tensordict import TensorDict

from replaystore_map import TensorDictMap

SIZE, WALKERS, STEPS = 12, 8, 100
MOVES = torch.tensor([[0, 1], [0, -1], [1, 0], [-1, 0]])


def add(new: Any, stored: Any = None) -> Any:
    return new if stored is None else new + stored


def cells(positions: torch.Tensor) -> Any:
    return TensorDict({"cell": positions}, batch_size=positions.shape[:-1])


def main() -> None:
    torch.manual_seed(0)
    visits = TensorDictMap(["cell"], {"type": "tensor", "capacity": SIZE**2}, write_fn=add)
    one_each = TensorDict({"count": torch.ones(WALKERS, dtype=torch.int64)}, [WALKERS])
    never = TensorDict({"count": 0})

    positions = torch.zeros(WALKERS, 2, dtype=torch.int64)
    for _ in range(STEPS):
        visits[cells(positions)] = one_each  # Walkers in the same cell are each counted.
        neighbours = (positions[:, None] + MOVES).clamp(0, SIZE - 1)
        counts = visits.get(cells(neighbours), never)["count"]
        choice = (counts + torch.rand(counts.shape)).argmin(dim=1)
        positions = neighbours[torch.arange(WALKERS), choice]

    with tempfile.TemporaryDirectory() as folder:
        visits.save(folder)
        restored = TensorDictMap(["cell"])
        restored.load(folder)
    grid = torch.cartesian_prod(torch.arange(SIZE), torch.arange(SIZE))
    total = restored.get(cells(grid), never)["count"].sum()
    print(f"{total} visits to {len(restored)} of {SIZE**2} cells")


if __name__ == "__main__":
    main()
