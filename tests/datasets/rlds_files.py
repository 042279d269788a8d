"""Writes RLDS files, and reads them in the plainest way, sharing nothing with the plugin."""

import io
import json
import pickle
import struct
import tarfile

import google_crc32c
import numpy as np
from PIL import Image


def varint(number):
    number, out = int(number) % 2**64, b""
    while number > 127:
        number, out = number // 128, out + bytes([number % 128 + 128])
    return out + bytes([number])


def sized(number, body):
    return varint(number * 8 + 2) + varint(len(body)) + body


def feature(values):
    if isinstance(values, bytes):  # Already a message.
        return values
    if isinstance(values, list) and all(isinstance(value, bytes) for value in values):
        return sized(1, b"".join(sized(1, value) for value in values))
    flat = np.ravel(values)
    if flat.dtype.kind == "f":
        return sized(2, sized(1, flat.astype("<f4").tobytes()))
    return sized(3, sized(1, b"".join(map(varint, flat))))


def example(columns):
    entries = (sized(1, key.encode()) + sized(2, feature(v)) for key, v in columns.items())
    return sized(1, b"".join(sized(1, entry) for entry in entries))


def record(payload):
    def checksum(data):
        bits = f"{google_crc32c.value(data):032b}"
        return struct.pack("<I", (int(bits[-15:] + bits[:-15], 2) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def read_varint(stream):
    digits = [stream.read(1)[0]]
    while digits[-1] > 127:
        digits.append(stream.read(1)[0])
    return sum(digit % 128 * 128**place for place, digit in enumerate(digits))


def messages(raw):
    stream = io.BytesIO(raw)
    while stream.tell() < len(raw):
        yield read_varint(stream) // 8, stream.read(read_varint(stream))


def read_examples(path):
    raw = io.BytesIO(path.read_bytes())
    while header := raw.read(12):
        payload = raw.read(struct.unpack("<QI", header)[0] + 4)[:-4]
        columns = {}
        for _, entry in messages(dict(messages(payload))[1]):
            parts = dict(messages(entry))
            [(kind, body)] = messages(parts[2])
            values = [value for _, value in messages(body)]
            if kind == 2:
                values = np.frombuffer(values[0], "<f4")
            elif kind == 3:
                stream, size, values = io.BytesIO(values[0]), len(values[0]), []
                while stream.tell() < size:
                    values.append(read_varint(stream))
            columns[parts[1].decode()] = values
        yield columns


def picture(pixels, form="PNG"):
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, form)
    return out.getvalue()


def tensor(dtype, *shape, encoding="none", kind="tensor"):
    sizes = {"dimensions": list(map(str, shape))} if shape else {}
    return {kind: {"shape": sizes, "dtype": dtype, "encoding": encoding}}


def group(**features):
    return {"featuresDict": {"features": features}}


def sequence(inner):
    return {"sequence": {"feature": inner, "length": "-1"}}


def demo(number, length=4, terminal=True):
    """An episode as the robot-data template writes it: its only reward is on the last step."""
    last = np.arange(length) == length - 1
    ramp = 100 * number + np.arange(length, dtype="f4")
    return {
        "steps/is_first": last[::-1],
        "steps/is_terminal": last & terminal,
        "steps/reward": last.astype("f4"),
        "steps/action": -ramp,
        "steps/observation/state": np.stack([ramp, ramp + 0.5], 1),
        "steps/language_instruction": [f"étape {number}".encode()] * length,
        "episode_id": [1000 * number],
    }


def write_rlds(folder, shards, observation=None, steps=None, **constants):
    """Each shard is a list of episodes. The rest declares what they have beyond a `demo`."""
    declared = {
        "is_first": tensor("bool"),
        "is_terminal": tensor("bool"),
        "reward": tensor("float32"),
        "action": tensor("float32"),
        "observation": group(state=tensor("float32", 2), **(observation or {})),
        "language_instruction": {"text": {}},
    }
    features = group(
        steps=sequence(group(**declared | (steps or {}))), episode_id=tensor("int32"), **constants
    )
    split = {"name": "train", "shardLengths": [str(len(shard)) for shard in shards]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": [split]}))
    paths = [
        folder / f"toy-train.tfrecord-{n:05d}-of-{len(shards):05d}" for n in range(len(shards))
    ]
    for path, shard in zip(paths, shards, strict=True):
        path.write_bytes(b"".join(record(example(episode)) for episode in shard))
    return paths


def write_tar(path, episodes, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for number, episode in enumerate(episodes):
            raw = pickle.dumps(episode, protocol)
            member = tarfile.TarInfo(f"sample_{number:012d}.data.pickle")
            member.size = len(raw)
            archive.addfile(member, io.BytesIO(raw))
    return path
