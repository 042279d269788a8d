from pathlib import Path

import pytest


@pytest.fixture
def samples():
    folder = Path(__file__).parents[3] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the real sample files belong in ../shared/samples, which is absent")
    return folder
