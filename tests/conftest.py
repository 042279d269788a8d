import subprocess

import pytest
import torch

pytest.register_assert_rewrite("support")
torch.set_num_threads(1)  # A forked child cannot use its parent's thread pool.


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 4 MiB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", str(disk)]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", str(disk)], check=True)


@pytest.fixture
def small_chunks(monkeypatch):
    """Make a few hundred rows span many chunks, as millions do in use."""
    monkeypatch.setattr("replaystore._checkpoint.chunking.CHUNK_BYTES", 2048)
    monkeypatch.setattr("replaystore._checkpoint.chunking._WINDOW", 200)
    monkeypatch.setattr("replaystore._storage.frozen._BLOCK_BYTES", 256)
