"""The contextual-bandit benchmarks, as TorchRL defines them."""

from typing import NamedTuple


class Preset(NamedTuple):
    name: str
    version: int
    one_hot: bool = False
    missing: str = "keep"
    target: str | None = None


PRESETS = {
    "adult_num": Preset("adult", 1, missing="drop", target="occupation"),
    "adult_onehot": Preset("adult", 1, one_hot=True, missing="drop", target="occupation"),
    "covertype": Preset("covertype", 3),
    "magic": Preset("MagicTelescope", 1),
    "mushroom_num": Preset("mushroom", 1),
    "mushroom_onehot": Preset("mushroom", 1, one_hot=True),
    "shuttle": Preset("shuttle", 1),
}
