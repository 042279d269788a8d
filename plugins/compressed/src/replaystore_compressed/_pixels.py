"""Turns a schema's pixel fields into frame numbers, and back."""

from collections.abc import Mapping
from typing import Annotated, Any, Protocol

import numpy as np
import pydantic
from numpy.typing import NDArray

import replaystore as rs
from replaystore_compressed import _stacks as stacks
from replaystore_compressed._codecs import Coder
from replaystore_compressed._pool import FramePool

#: An axis of one row, or None for a value that is a single frame.
StackAxis = Annotated[int, pydantic.Field(strict=True)] | None
_UNDECIDED = -2


class Decoder(Protocol):
    coder: Coder | None

    def decode(self, numbers: NDArray[Any], size: int) -> NDArray[Any]: ...


def plan_axes(schema: rs.Schema, choice: Any) -> dict[str, list[int]]:
    """The pixel fields, each with the axes that it may be stacked on."""
    given: dict[str, int | None] = {}
    if isinstance(choice, Mapping):
        for key, axis in choice.items():
            for name in schema.select([key]):
                given |= {twin: axis for twin in schema.fields if _root(twin) == _root(name)}
    elif choice != "auto":
        given = {
            name: choice for name, field in schema.fields.items() if stacks.holds_pixels(field)
        }
    axes = {}
    for name, field in schema.fields.items():
        if name in given:
            axis, dims = given[name], len(field.shape)
            if (
                field.kind != "tensor"
                or not field.row_bytes
                or not (axis is None or -dims <= axis < dims)
            ):
                raise rs.SchemaError(
                    f"stack_axis={axis} does not fit {name!r}, of shape {field.shape}."
                )
            axes[name] = [stacks.WHOLE if axis is None else axis % dims]
        elif stacks.holds_pixels(field):
            axes[name] = stacks.likely_axes(field.column_shape)
    return axes


def _root(name: str) -> str:
    return name.removeprefix("next/")


def decode_columns(
    columns: rs.Columns, cuts: Mapping[str, stacks.Geometry], source: Decoder
) -> rs.Columns:
    """Replace the frame numbers of the pixel columns with pixels."""
    by_size: dict[int, dict[str, NDArray[Any]]] = {}
    for name, cut in cuts.items():
        if name in columns:
            numbers = columns[name][:, : cut.depth].ravel()
            if source.coder is None:
                columns[name] = stacks.join(source.decode(numbers, cut.size), cut)
            else:
                by_size.setdefault(cut.size, {})[name] = numbers
    for size, wanted in by_size.items():  # Most frames of a row appear twice, so decode each once.
        ordered = np.sort(np.concatenate(list(wanted.values())))
        is_first = np.ones(len(ordered), bool)
        is_first[1:] = ordered[1:] != ordered[:-1]  # Quicker than np.unique for so few.
        distinct = ordered[is_first]
        frames = source.decode(distinct, size)
        for name, numbers in wanted.items():
            columns[name] = stacks.join(frames.take(distinct.searchsorted(numbers), 0), cuts[name])
    return columns


class PixelFields:
    """`chosen` holds each field's axis, which its first rows decide, and lasts as the rows do."""

    def __init__(self, schema: rs.Schema, axes: dict[str, list[int]], chosen: NDArray[Any]) -> None:
        self.schema, self.names = schema, list(axes)
        self._possible, self._chosen = axes, chosen
        self._positions = {name: position for position, name in enumerate(axes)}
        self.widths = {
            name: max(stacks.depth(schema.fields[name].column_shape, axis) for axis in possible)
            for name, possible in axes.items()
        }
        numbers = {name: rs.Field(dtype="int32", shape=(n,)) for name, n in self.widths.items()}
        self.stored_schema = rs.Schema(fields=schema.fields | numbers, tree=schema.tree)
        self._latest = dict.fromkeys(map(_root, axes), 0)
        self._cuts: dict[str, stacks.Geometry] = {}
        self._cuts_for = b""

    def axis(self, name: str) -> int:
        axis = int(self._chosen.item(self._positions[name]))
        return self._possible[name][0] if axis == _UNDECIDED else axis

    def forget_axes(self) -> None:
        self._chosen[:] = _UNDECIDED

    def take_axes(self, axes: Mapping[str, int]) -> bool:
        """Cut stacks as a checkpoint did, if that is possible. Return whether it is."""
        if axes.keys() != self._positions.keys():
            return False
        for name, position in self._positions.items():
            if axes[name] not in self._possible[name] or self._chosen[position] not in (
                _UNDECIDED,
                axes[name],
            ):
                return False
        self._chosen[: len(axes)] = [axes[name] for name in self.names]
        return True

    def encode(self, columns: rs.Columns, pool: FramePool) -> rs.Columns:
        count = len(next(iter(columns.values())))
        for name, position in self._positions.items():
            if self._chosen.item(position) == _UNDECIDED:
                shape = columns[name].shape
                twins = [
                    c for n, c in columns.items() if _root(n) == _root(name) and c.shape == shape
                ]
                self._chosen[position] = stacks.detect_axis(twins, self._possible[name])
        numbers = {name: np.zeros((count, width), np.int32) for name, width in self.widths.items()}
        plans = [(columns[n], numbers[n].data, self.axis(n), _root(n)) for n in self.names]
        for row in range(count):
            for column, found, axis, root in plans:
                near = self._latest[root]
                for position, frame in enumerate(stacks.split(column[row], axis)):
                    found[row, position] = near = pool.add(frame, near)
                self._latest[root] = near
        return columns | numbers

    def decode(self, columns: rs.Columns, pool: FramePool) -> rs.Columns:
        if (chosen := self._chosen.tobytes()) != self._cuts_for:
            self._cuts = {
                n: stacks.Geometry.of(self.schema.fields[n], self.axis(n)) for n in self.names
            }
            self._cuts_for = chosen
        return decode_columns(columns, self._cuts, pool)
