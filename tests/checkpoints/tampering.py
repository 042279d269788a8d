"""Changes a checkpoint and seals it again, as someone who knows the format could."""

import json
from contextlib import contextmanager

import replaystore as rs
from replaystore.formats import checksum


def read_manifest(folder):
    content = json.loads((folder / "manifest.json").read_bytes())
    del content["xxh3"]
    return content


def seal(folder, content):
    """`content` is the manifest as a dict, or as JSON text."""
    text = content if isinstance(content, str) else json.dumps(content)
    body = text.removeprefix("{").encode()
    (folder / "manifest.json").write_bytes(b'{"xxh3":"%s",\n' % checksum(body).encode() + body)


@contextmanager
def manifest_of(folder):
    content = read_manifest(folder)
    yield content
    seal(folder, content)


def put(content, path, value):
    """Set the entry at a path of keys. A callable `value` is given the entry that was there."""
    *parents, last = path
    for key in parents:
        content = content[key]
    content[last] = value(content[last]) if callable(value) else value


def paths_in(content, path=()):
    items = content.items() if isinstance(content, dict) else enumerate(content)
    for key, item in items:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from paths_in(item, (*path, key))


def rewrite_file(folder, change, stream="main-rows"):
    """Pass a stream's last file through `change`: a chunk, or the `memmap` format's index."""
    with manifest_of(folder) as content:
        segment = content["saves"][-1]["streams"][stream][-1]
        entry = segment["files"][-1]
        file = folder / "segments" / segment["name"] / entry["name"]
        raw = change(file.read_bytes())
        file.write_bytes(raw)
        entry.update(size=len(raw), xxh3=checksum(raw))


def with_header(raw, change):
    """A file whose first line, which is JSON, went through `change`."""
    line, _, rest = raw.partition(b"\n")
    header = json.loads(line)
    change(header)
    line = json.dumps(header).encode()
    return line + b" " * (-(len(line) + 1) % 64) + b"\n" + rest


def use(folder):
    """Do all that a user might with a checkpoint. Give each refusal; other errors escape."""

    def load_and_sample():
        buffer = rs.load(folder)
        try:
            if len(buffer):
                buffer[:], buffer.sample(2)
        finally:
            buffer.close()

    def refusal(action):
        try:
            action()
        except rs.ReplayStoreError as error:
            return str(error)
        return ""

    actions = (lambda: rs.verify(folder), load_and_sample, lambda: rs.load_episodes(folder)[:])
    return list(map(refusal, actions))
