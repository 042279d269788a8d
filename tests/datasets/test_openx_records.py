"""The TFRecord and Example parser, and its fuzzing."""

import struct
import zlib

import numpy as np
import pytest

import replaystore as rs
from replaystore_openx import _records
from replaystore_openx._source import OpenX

from .rlds_files import (
    demo,
    example,
    picture,
    record,
    sequence,
    sized,
    tensor,
    varint,
    write_rlds,
)


def parsed(message):
    return _records.parse_example(example({"x": message}))["x"]


@pytest.mark.parametrize("block", [16, 1 << 20])
def test_integers_of_every_width(block, monkeypatch):
    monkeypatch.setattr(_records, "_BLOCK_BYTES", block)
    rng = np.random.default_rng(0)
    values = rng.integers(-(2**63), 2**63, 2000) >> rng.integers(0, 64, 2000)
    values = np.array([*values, 0, 127, 128, -1, 2**63 - 1, -(2**63)])
    assert parsed(values).tolist() == values.tolist()


def test_numbers_may_be_unpacked_or_in_several_runs():
    integers = sized(1, varint(300) + varint(-2)) + b"\x08" + varint(70000) + sized(1, b"\x01")
    assert parsed(sized(3, integers)).tolist() == [300, -2, 70000, 1]
    floats = b"\x0d" + struct.pack("<f", 0.5) + sized(1, struct.pack("<2f", 1, 2))
    assert parsed(sized(2, floats)).tolist() == [0.5, 1, 2]
    assert [len(parsed(empty)) for empty in (b"", sized(1, b""), sized(2, b""))] == [0, 0, 0]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (sized(3, sized(1, b"\x80") + sized(1, b"\x01")), "ends inside an integer"),
        (sized(3, sized(1, b"\x80" * 10 + b"\x01")), "has no end"),
        (sized(3, sized(1, b"\x80" * 9 + b"\x02")), "more than 64 bits"),
        (sized(2, sized(1, b"12") + sized(1, b"34")), "ends inside a float"),
        (sized(1, b"\x0a\x7fshort"), "longer than its message"),
        (sized(1, b"") + sized(2, b""), "not one list"),
        (sized(1, sized(2, b"")), "no field 2"),
    ],
)
def test_malformed_messages(message, cause):
    with pytest.raises(ValueError, match=cause):
        parsed(message)


class Target:
    """A small file with every kind of feature, read through the source."""

    def __init__(self, folder):
        episodes = [
            demo(number, 3)
            | {
                "steps/observation/image": [picture(np.full((2, 2), n, "u1")) for n in range(3)],
                "steps/packed": [zlib.compress(bytes([n, 7])) for n in range(3)],
                "steps/wide": [-1, 300, 2**40],
                "steps/hits/ragged_flat_values": [5, 600, 7],
                "steps/hits/ragged_row_lengths_0": [2, 0, 1],
            }
            for number in (1, 2)
        ]
        steps = {
            "packed": tensor("uint8", 2, encoding="zlib"),
            "wide": tensor("int64"),
            "hits": sequence(tensor("int32")),
        }
        image = {"image": tensor("uint8", 2, 2, 1, kind="image")}
        [self.path] = write_rlds(folder, [episodes], image, steps)
        self.payloads = list(map(example, episodes))
        self.source = OpenX(path=folder)
        [self.shard] = self.source.shards()
        self.paths = {"records": self.path, "features": folder / "features.json"}

    def read(self, raw):
        """The columns of each episode, or None if the file is refused."""
        self.path.write_bytes(raw)
        try:
            return [dict(flat(rows)) for rows in self.source.episodes(self.shard, self.paths)]
        except rs.CorruptionError as error:
            message = str(error)
        assert self.path.name in message
        return None


def flat(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, [row.tobytes() if hasattr(row, "dtype") else row for row in value]


def mutate(raw, rng):
    at, size, raw = rng.integers(len(raw)), rng.integers(1, 9), bytearray(raw)
    match rng.integers(6):
        case 0:
            raw[at] ^= 1 << rng.integers(8)
        case 1:
            raw[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFF])
        case 2:
            del raw[at : at + size]
        case 3:
            raw[at:at] = rng.bytes(size)
        case 4:
            del raw[at:]
        case 5:
            raw[at:at] = raw[at : at + size]
    return bytes(raw)


def test_any_damage_to_a_file_is_refused(tmp_path):
    target, rng = Target(tmp_path), np.random.default_rng(1)
    whole = target.path.read_bytes()
    truth = target.read(whole)
    assert len(truth) == 2
    for _ in range(300):
        raw = mutate(whole, rng)
        assert target.read(raw) == (truth if raw == whole else None)
    for raw in (b"", record(target.payloads[0]), whole * 2):
        assert target.read(raw) is None


def test_damage_under_good_checksums_is_refused_or_stays_in_its_value(tmp_path):
    """A changed value with a good checksum is a valid file. Nothing else may move with it."""
    target, rng = Target(tmp_path), np.random.default_rng(2)
    first, second = target.payloads
    truth, refused = target.read(record(first) + record(second)), 0
    for _ in range(600):
        payload = mutate(first, rng)
        if (found := target.read(record(payload) + record(second))) is None:
            refused += 1
            continue
        assert len(payload) == len(first)
        assert found[1:] == truth[1:]
        assert {key: len(rows) for key, rows in found[0].items()} == dict.fromkeys(truth[0], 3)
        changed = {key.removeprefix("next/") for key in truth[0] if found[0][key] != truth[0][key]}
        assert len(changed - {"terminated", "truncated"}) <= 1
    assert 450 < refused < 600
