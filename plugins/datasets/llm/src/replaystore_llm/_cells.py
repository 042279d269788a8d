"""Object arrays, with a cell for each conversation of a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import NonTensorData, NonTensorStack


def map_cells(function: Callable[..., Any], *arrays: Any) -> Any:
    """An object array of results, which unlike np.vectorize leaves lists whole."""
    arrays = np.broadcast_arrays(*arrays)
    results = np.empty(arrays[0].shape, object)
    for at in np.ndindex(results.shape):
        results[at] = function(*(array[at] for array in arrays))
    return results


def positions(shape: tuple[int, ...]) -> Any:
    return np.fromiter(np.ndindex(shape), object).reshape(shape)


def non_tensor(texts: Any) -> Any:
    if texts.ndim and texts.size:
        return NonTensorStack(*(non_tensor(texts[at, ...]) for at in range(len(texts))))
    return NonTensorData(data=texts.item() if texts.size else None, batch_size=texts.shape)
