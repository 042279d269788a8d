"""The column that ends episodes, and whether the ledger agrees with it."""

from replaystore._data.chunks import any_in_row
from replaystore._data.dtypes import Array, Columns
from replaystore._data.names import Key
from replaystore._data.schema import Schema
from replaystore._data.tensors import on_host
from replaystore._errors import SchemaError, suggest
from replaystore._protocols import Storage


def done_column(schema: Schema, done_key: Key) -> str:
    name = schema.find(done_key)
    if name is None or schema.fields[name].kind != "tensor":
        raise SchemaError(
            f"Episodes end at the key {done_key!r}, which the rows lack. Set done_key= to the "
            f"key that marks an episode's last step. {suggest('done', schema.fields)}"
        )
    return name


def check_ends(storage: Storage, done: str, slots: Array, columns: Columns) -> None:
    """Refuse rows whose episodes were tracked by another key. `columns` may have their flags."""
    flags = on_host(columns[done] if done in columns else storage.read(slots, [done])[done])
    last = storage.ledger.last.take(slots)
    if flags.tobytes() != last.tobytes() and (any_in_row(flags) & ~last).any():
        raise SchemaError(
            f"Rows with {done!r} set were written without it as their done_key, so their "
            "episodes are not known. Add them again through a buffer with this done_key."
        )
