"""Rows in memory that is allocated at the first write, on the host or on a device."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Annotated, Any

import numpy as np
import pydantic
import torch

from replaystore._data.dtypes import Array, Columns
from replaystore._data.schema import Field, Schema
from replaystore._data.tensors import on_host, to_tensor
from replaystore._storage.base import BaseStorage
from replaystore._storage.options import StorageOptions

# Larger fields gain nothing from sharing a cache line, and would be copied twice.
_PACKED_FIELD_BYTES = 256
_MANY_ROWS = 2048


def _usable_device(value: Any) -> str:
    try:
        device = torch.device(value)
        torch.empty(0, device=device)
    except Exception as error:  # torch raises a different type for each backend.
        raise ValueError(f"this machine cannot use that device ({error})") from None
    return str(device)


Device = Annotated[str, pydantic.BeforeValidator(_usable_device)]


class TensorStorage(BaseStorage):
    """The fastest storage. Ragged and JSON fields stay on the host whatever the `device`."""

    class Options(StorageOptions):
        device: Device = "cpu"

    _columns: Columns
    _on_device: "dict[str, _DeviceColumn]"
    _packed: dict[str, str]
    _rows: Array
    _bytes: memoryview
    _whole_rows: Callable[[Columns], Any] | None

    def open(self) -> None:
        device = torch.device(self.options.device)
        self.device = None if device.type == "cpu" else device

    def allocate(self, schema: Schema) -> None:
        self._free()
        capacity: int = self.options.capacity
        fixed = {name: f for name, f in schema.fields.items() if f.kind == "tensor" and f.row_bytes}
        if self.device is not None:
            self._on_device = {n: _DeviceColumn(f, capacity, self.device) for n, f in fixed.items()}
            fixed = {}
        small = {name: f for name, f in fixed.items() if f.row_bytes <= _PACKED_FIELD_BYTES}
        if len(small) > 1:
            self._pack(small, capacity)
            if len(small) == len(schema.fields):
                self._whole_rows = itemgetter(*self._packed)
        for name, field in schema.fields.items():
            if name not in self._columns and name not in self._on_device:
                self._columns[name] = field.empty(capacity)

    def _pack(self, fields: dict[str, Field], capacity: int) -> None:
        """Lay small fields side by side, so that a random row costs one trip to memory."""
        widest_first = sorted(fields, key=lambda name: -fields[name].column_dtype.itemsize)
        self._packed = {name: f"f{i}" for i, name in enumerate(widest_first)}
        parts = [(self._packed[n], fields[n].column_dtype, fields[n].shape) for n in widest_first]
        self._record = np.dtype(parts, align=True)
        self._rows = np.zeros(capacity, f"V{self._record.itemsize}")
        self._bytes = self._rows.view(np.uint8).data
        records = self._rows.view(self._record)
        self._columns = {name: records[part] for name, part in self._packed.items()}

    def read(self, slots: Array, keys: Sequence[str]) -> Columns:
        columns = self.read_on_device(slots, keys)
        return {n: on_host(c) for n, c in columns.items()} if self._on_device else columns

    def read_on_device(self, slots: Array, keys: Sequence[str]) -> Columns:
        columns: dict[str, Any] = {}
        records, index, packed = None, None, self._packed
        for name in keys:
            if name in packed:
                if records is None:
                    records = self._rows.take(slots).view(self._record)
                columns[name] = records[packed[name]].copy()
            elif name in self._on_device:
                index = torch.tensor(slots, device=self.device) if index is None else index
                columns[name] = self._on_device[name].read(index)
            else:
                columns[name] = self._columns[name].take(slots, 0)
        return columns

    def write(self, slots: Array, columns: Columns) -> None:
        start, count, stored = slots.item(0), len(slots), self._columns
        where = slice(start, start + count) if slots.item(-1) - start == count - 1 else slots
        if count == 1 and self._whole_rows is not None:
            try:  # One copy of the joined fields costs less than an assignment for each.
                row = b"".join(self._whole_rows(columns))
            except TypeError:
                pass  # A column is not contiguous.
            else:
                offset = start * self._record.itemsize
                self._bytes[offset : offset + len(row)] = row
                return
        if not self._on_device:
            for name, column in columns.items():
                if count > _MANY_ROWS and name in self._packed:
                    _as_items(stored[name])[where] = _as_items(np.ascontiguousarray(column))
                else:
                    stored[name][where] = column
            return
        index = where if isinstance(where, slice) else torch.tensor(slots, device=self.device)
        for name, column in columns.items():
            if name in self._on_device:
                self._on_device[name].write(index, column)
            else:
                stored[name][where] = on_host(column)

    def close(self) -> None:
        super().close()
        self._free()

    def _free(self) -> None:
        self._columns, self._on_device, self._packed, self._rows = {}, {}, {}, np.empty(0)
        self._bytes, self._whole_rows = self._rows.data, None


def _as_items(column: Array) -> Array:
    """A view with one item a row, which NumPy scatters faster than it does short rows."""
    return column.reshape(len(column), -1).view(f"V{column[0:1].nbytes}")[:, 0]


class _DeviceColumn:
    """Kept as bytes, because devices cannot index every dtype."""

    def __init__(self, field: Field, capacity: int, device: torch.device) -> None:
        self._dtype, self._shape = getattr(torch, field.dtype), field.column_shape
        try:
            with torch.inference_mode(False):
                self._bytes = torch.empty(
                    capacity, field.row_bytes, dtype=torch.uint8, device=device
                )
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error

    def read(self, index: torch.Tensor) -> torch.Tensor:
        return self._bytes.index_select(0, index).view(self._dtype).view(len(index), *self._shape)

    def write(self, index: slice | torch.Tensor, column: Any) -> None:
        tensor = column if isinstance(column, torch.Tensor) else to_tensor(np.array(column))
        flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
        rows = flat.as_strided(flat.shape, (1,)).view(torch.uint8).view(len(tensor), -1)
        self._bytes[index] = rows.to(self._bytes.device)
