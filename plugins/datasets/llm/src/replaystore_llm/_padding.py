"""Pads a batch of ragged tokens into what a model takes."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict

IGNORED = -100


@dataclass(frozen=True)
class PadTokens:
    """Replaces `tokens` by `input_ids`, `attention_mask` and `labels`. A pair shares one width."""

    pad_id: int
    left: bool = False
    width: int | None = None
    multiple: int = 1

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, TensorDict):
            return batch
        # Reading and setting through the TensorDict would cost more than the padding does.
        top: Any = batch._tensordict
        sides = [top[side]._tensordict for side in ("chosen", "rejected") if side in top]
        holders = [holder for holder in (top, *sides) if "tokens" in holder]
        columns = [_rows(holder.pop("tokens")) for holder in holders]
        longest = max((len(row) for rows in columns for row in rows), default=0)
        width = -(-max(self.width or 0, longest) // self.multiple) * self.multiple
        shape = (*batch.batch_size, width)
        for holder, rows in zip(holders, columns, strict=True):
            for key, array in self._padded(holder, rows, width).items():
                holder[key] = torch.from_numpy(array.reshape(shape))
        return batch

    def _padded(
        self, holder: dict[str, Any], rows: list[NDArray[Any]], width: int
    ) -> dict[str, NDArray[Any]]:
        shape = len(rows), width
        ids, mask = np.full(shape, self.pad_id, np.int64), np.zeros(shape, np.int64)
        made = {"input_ids": ids, "attention_mask": mask}
        starts = [width - len(row) if self.left else 0 for row in rows]
        for n, (start, row) in enumerate(zip(starts, rows, strict=True)):
            real = n, slice(start, start + len(row))
            ids[real], mask[real] = row, 1
        if (spans := _labelled(holder, rows)) is not None:
            labels = made["labels"] = np.full(shape, IGNORED, np.int64)
            for n, start in enumerate(starts):
                for first, end in spans[n]:
                    labels[n, start + first : start + end] = rows[n][first:end]
        if "steps" in holder:
            verdicts = made["step_labels"] = np.full(shape, IGNORED, np.int64)
            for n, steps in enumerate(_rows(holder.pop("steps"))):
                verdicts[n, starts[n] + steps[:, 0]] = steps[:, 1]
        return made


def join_few(rows: list[Any]) -> Any:
    """A `collate_fn` for `PadTokens` alone. A nested tensor costs more than a few rows do."""
    joined: dict[str, Any] = {}
    for key in rows[0]._tensordict:
        values = [row._tensordict[key] for row in rows]
        if key in ("chosen", "rejected"):
            joined[key] = join_few(values)
        elif key in ("tokens", "spans"):
            joined[key] = [value.numpy() for value in values]
        elif key == "prompt_length":
            joined[key] = torch.stack(values)
    return TensorDict._new_unsafe(joined, torch.Size([len(rows)]), nested=False)


def _labelled(holder: dict[str, Any], rows: list[NDArray[Any]]) -> list[Any] | None:
    """Each row's runs of labelled tokens, unless `keys=` left out what tells them."""
    if "spans" in holder:
        return [spans.tolist() for spans in _rows(holder.pop("spans"))]
    if "prompt_length" in holder:
        lengths = holder["prompt_length"].numpy().reshape(-1).tolist()
        return [[(length, len(row))] for length, row in zip(lengths, rows, strict=True)]
    return None


def _rows(column: Any) -> list[NDArray[Any]]:
    if isinstance(column, list):
        return column
    if not hasattr(column, "_offsets"):  # A single row.
        return [column.numpy()]
    # The public `values()` and `offsets()` go through Python dispatch, which is slow.
    values, offsets = column._values.numpy(), column._offsets.tolist()  # noqa: SLF001
    return [values[start:stop] for start, stop in pairwise(offsets)]
