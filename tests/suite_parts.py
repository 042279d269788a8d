"""Runs part of a conformance suite, for a variant of a backend that passes the whole."""


def only(suite, *words):
    """The suite, less the tests whose names have none of these words."""
    names = [name for name in dir(suite) if name.startswith("test_")]
    assert all(any(word in name for name in names) for word in words)
    dropped = [name for name in names if not any(word in name for word in words)]
    return type(suite.__name__, (suite,), dict.fromkeys(dropped))


#: The tests that depend on how a storage encodes its columns, and not on core's write path.
COLUMN_TESTS = (
    "test_read_",
    "test_write_",
    "by_a_load",
    "allocate",
    "come_back",
    "ragged",
)
