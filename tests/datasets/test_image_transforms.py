import numpy as np
import torch
from walks import png

import replaystore as rs
from replaystore_datasets import Resize, ToFloatImages


def test_a_sources_transforms_need_no_cache_and_no_passing_again(load_walks, tmp_path):
    plain, data = load_walks(extras=True), load_walks(extras=True, floats=True)
    assert plain.storage.folder == data.storage.folder
    data.save(tmp_path / "run")
    batch = rs.load(tmp_path / "run").sample(3)
    expected = plain[batch["index"]]["next", "pixels"].permute(0, 3, 1, 2) / 255
    assert torch.equal(batch["next", "pixels"], expected)
    assert set(data.sample(3, keys=["action"]).keys()) == {"action", "index"}


def test_images_resize_in_either_layout():
    board = torch.tensor([[0, 200], [200, 0]], dtype=torch.uint8).repeat(4, 6)
    batch = {"pixels": board[None, None, :, :, None].expand(2, 5, 8, 12, 3)}
    small = Resize((1, 1), channels_last=True)(dict(batch))["pixels"]
    assert (small.shape, small.dtype, small.unique().tolist()) == (
        (2, 5, 1, 1, 3),
        torch.uint8,
        [100],
    )
    assert Resize(4)(ToFloatImages()(batch))["pixels"].shape == (2, 5, 3, 4, 4)


def test_images_of_different_sizes_resize_to_one():
    class Sizes:
        def shards(self):
            return [rs.Shard(name="all", files={})]

        def episodes(self, shard, paths):
            yield {"pixels": [png(np.full((n, n + 1, 3), 51, np.uint8)) for n in (4, 6)]}

    steps = [ToFloatImages(), Resize(2)]
    data = rs.load_dataset(Sizes(), transform=steps, sampler="without_replacement")
    assert torch.allclose(data.sample(2)["pixels"], torch.full((2, 3, 2, 2), 0.2))
