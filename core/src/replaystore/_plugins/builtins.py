"""Core's entry point: built-in components register as any plugin's do."""

from replaystore._plugins.entries import Entry, hookimpl

_BUILT_IN = [
    ("storage", "list", "_storage.list:ListStorage", "Any Python object; may be unbounded"),
    ("storage", "tensor", "_storage.tensor:TensorStorage", "Preallocated, on any device"),
    ("sampler", "uniform", "_sampling.simple:Uniform", "Every row equally likely"),
    ("sampler", "without_replacement", "_sampling.simple:WithoutReplacement", "Shuffled epochs"),
    ("sampler", "prioritized", "_sampling.prioritized:Prioritized", "In proportion to priority"),
    ("sampler", "slice", "_sampling.slices:Slice", "Windows of consecutive steps"),
    ("writer", "top_k", "_storage.top_k:TopK", "Keeps the rows with the highest value of a key"),
    ("writer", "round_robin", "_storage.writers:RoundRobin", "Overwrites the oldest row"),
    ("writer", "immutable", "_storage.writers:Immutable", "Refuses every write"),
    ("checkpointer", "native", "_checkpoint.native:Native", "Checksummed and incremental"),
    ("checkpointer", "flat", "_checkpoint.native:Flat", "native, with the flat hook"),
    ("checkpointer", "nested", "_checkpoint.native:Nested", "native, with the nested hook"),
    ("hook", "flat", "_checkpoint.compact:FlatHook", "Stores each observation once"),
    ("hook", "nested", "_checkpoint.compact:NestedHook", "flat, grouped by episode"),
]


@hookimpl
def replaystore_entries() -> list[Entry]:
    return [Entry(kind, name, f"replaystore.{to}", about) for kind, name, to, about in _BUILT_IN]
