import pytest

from replaystore_map import TensorDictMap


@pytest.fixture(params=["list", "tensor", "memmap"])
def make_map(request):
    """Makes maps over each kind of storage."""
    made = []

    def make(in_keys=("k",), capacity=100, schema=None, **options):
        storage = {"type": request.param, "capacity": capacity, "schema": schema or {}}
        made.append(TensorDictMap(in_keys, storage, **options))
        return made[-1]

    yield make
    for item in made:
        item.storage.close()
