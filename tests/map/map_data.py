import torch
from tensordict import TensorDict


def batch(**entries):
    """A flat TensorDict from tensors and lists of numbers."""
    entries = {name: torch.as_tensor(value) for name, value in entries.items()}
    return TensorDict(entries, [len(next(iter(entries.values())))])


def keys(*numbers):
    return batch(k=torch.tensor(numbers, dtype=torch.int64))


def values(*numbers):
    return batch(v=torch.tensor(numbers, dtype=torch.int64))


def contents(mapping, below=20):
    """A map from `keys` to `values` as a dict."""
    present = mapping.contains(keys(*range(below))).nonzero().flatten().tolist()
    assert len(mapping) == len(present)
    return dict(zip(present, mapping[keys(*present)]["v"].tolist(), strict=True)) if present else {}


def add(new, stored=None):
    return new if stored is None else new + stored


def digits(new, stored=None):
    """A merge that shows the order of its calls, and which form was used."""
    return new + 90 if stored is None else (stored * 10 + new).apply(lambda x: x % 10**12)


def last_digit(keys):
    return keys["k"] % 10
