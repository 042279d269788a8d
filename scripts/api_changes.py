"""Decides whether calls that fitted one signature still fit another."""

import ast
from collections.abc import Iterable
from typing import NamedTuple

SIGNS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


class Parameters(NamedTuple):
    positional: list[str]
    by_name: set[str]
    defaults: dict[str, str | None]  # None if it is required.
    rest: set[str]  # "*" and "**".


def parse(signature: str) -> Parameters:
    function = ast.parse(f"def f{signature}: ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    given = function.args
    positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    keywords = [argument.arg for argument in given.kwonlyargs]
    values = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    pairs = zip([*positional, *keywords], [*values, *given.kw_defaults], strict=True)
    return Parameters(
        positional,
        {*positional[len(given.posonlyargs) :], *keywords},
        {name: None if value is None else ast.unparse(value) for name, value in pairs},
        {stars for stars, there in (("*", given.vararg), ("**", given.kwarg)) if there},
    )


def breaks(recorded: str, current: str) -> list[str]:
    """Why a call that worked would now fail or do something else. No signature is an attribute."""
    if not recorded or not current:
        return [] if recorded == current else ["it changed between a call and an attribute"]
    old, new = parse(recorded), parse(current)
    found = [f"it no longer takes {stars} arguments" for stars in sorted(old.rest - new.rest)]
    found += [f"it no longer takes {name}=" for name in sorted(old.by_name - new.by_name)]
    if new.positional[: len(old.positional)] != old.positional:
        found.append("its positional arguments changed")
    for name, default in new.defaults.items():
        before = old.defaults.get(name, "absent")
        if default is None and before is not None:
            found.append(f"it now requires {name}")
        elif before not in (None, "absent", default):
            found.append(f"the default of {name} was {before}")
    return found


def is_widened(name: str, current: Iterable[str]) -> bool:
    """Whether a missing entry was a bound, such as "alpha <= 2", that now admits more."""
    *subject, sign, bound = ["", *name.split(" ")]
    if sign not in SIGNS.values():
        return False
    same_side = " ".join([*subject, sign[0]]).lstrip()
    others = [float(other.rpartition(" ")[2]) for other in current if other.startswith(same_side)]
    return all(new < float(bound) if sign[0] == ">" else new > float(bound) for new in others)
