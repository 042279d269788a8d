"""The check that fails CI when the public API breaks. `make lint` runs it on the real record."""

import pytest
from check_api import broken, read_record

RECORDED = "(url, mode=None, *, version=1, keys, **options)"


@pytest.mark.parametrize(
    "current",
    [
        RECORDED,
        "(url, mode=None, extra=0, *, version=1, keys, more=(), **renamed)",
        "(url='.', mode=None, version=1, *, keys=None, **options)",
    ],
)
def test_a_signature_may_grow(current):
    assert broken({"load": RECORDED}, {"load": current, "other": ""}) == []


@pytest.mark.parametrize(
    ("current", "why"),
    [
        ("(path, mode=None, *, version=1, keys, **options)", "no longer takes url="),
        ("(url, /, mode=None, *, version=1, keys, **options)", "no longer takes url="),
        ("(url, *, mode=None, version=1, keys, **options)", "positional"),
        ("(url, new=0, mode=None, *, version=1, keys, **options)", "positional"),
        ("(url, mode=None, *, keys, **options)", "no longer takes version="),
        ("(url, mode=None, *, version=2, keys, **options)", "default of version was 1"),
        ("(url, mode, *, version=1, keys, **options)", "now requires mode"),
        ("(url, mode=None, *, version=1, keys, new, **options)", "now requires new"),
        ("(url, mode=None, *, version=1, keys)", "no longer takes **"),
        ("", "between a call and an attribute"),
    ],
)
def test_a_narrower_signature_is_a_break(current, why):
    assert why in " ".join(broken({"load": RECORDED}, {"load": current}))


def test_a_name_that_is_gone_is_a_break():
    recorded = read_record(["# Comment", "", "extra h5", "storage h5(*, key=('a', 'b'))"])
    assert recorded == {"extra h5": "", "storage h5": "(*, key=('a', 'b'))"}
    assert broken(recorded, {"extra h5": ""}) == ["storage h5: it is gone."]


@pytest.mark.parametrize(
    ("now", "breaks"),
    [(["<= 3", ">= -1"], 0), ([], 0), (["<= 1", ">= 0"], 1), (["< 2", "> 0"], 2)],
)
def test_bounds_may_only_widen(now, breaks):
    recorded = {"sampler x alpha <= 2": "", "sampler x alpha >= 0": ""}
    assert len(broken(recorded, {f"sampler x alpha {bound}": "" for bound in now})) == breaks
