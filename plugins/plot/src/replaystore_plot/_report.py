"""What a report shows, as plain numbers. A string in place of a part says why it is missing."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Returns:
    """`values` has a row for each episode, and a column for each component of the reward."""

    field: str
    values: Array
    sums_components: bool


@dataclass(frozen=True)
class Episodes:
    """In the order of `buffer.episodes()`. A partial one counts the steps that are left of it."""

    lengths: Array
    whole: Array
    returns: Returns | str


@dataclass(frozen=True)
class Sizes:
    """Bytes by field. Those of the `estimated` fields are scaled up from some of the rows."""

    raw: dict[str, int]
    estimated: set[str]
    unknown: list[str]

    @property
    def total(self) -> int:
        return sum(self.raw.values())


@dataclass(frozen=True)
class Strip:
    """Images of shape [height, width] or [height, width, 3], with values from 0 to 1."""

    field: str
    images: list[Array]
    captions: list[str]
    note: str


@dataclass(frozen=True)
class Section:
    """One storage. `stored` is its size in a checkpoint, or what it says that it takes."""

    name: str
    facts: list[str]
    rows: int
    episodes: Episodes | str
    sizes: Sizes
    stored: tuple[str, int] | None
    priorities: Array | None
    strip: Strip | None


@dataclass(frozen=True)
class Report:
    """An ensemble has a section for each member, and anything else has one."""

    title: str
    facts: list[str]
    sections: list[Section]
