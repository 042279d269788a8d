"""The `compressed` and `frames` storages, and the codecs that they use."""

import replaystore as rs

__all__: list[str] = []

_ENTRIES = [
    ("storage", "compressed", "_rows:CompressedStorage", "Each row compressed on its own"),
    ("storage", "frames", "_frames:FramesStorage", "Each distinct frame of stacked pixels once"),
    ("packer", "compressed", "_rows:RowPacker", "Checkpoints compressed rows as they are"),
    ("packer", "frames", "_frame_packer:FramePacker", "Checkpoints frames as they are"),
    ("codec", "lz4", "_codecs:Lz4", "The quickest to decompress"),
    ("codec", "zstd", "_codecs:Zstd", "Smaller than lz4"),
]


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    return [rs.Entry(kind, name, f"{__name__}.{to}", about) for kind, name, to, about in _ENTRIES]
