"""A progress bar for long work in a terminal."""

import sys
from collections.abc import Iterator

from replaystore._data.dtypes import Columns

_DELAY_SECONDS = 1.0


def with_progress(chunks: Iterator[Columns], rows: int, label: str) -> Iterator[Columns]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield from chunks
        return
    from tqdm import tqdm

    with tqdm(
        desc=label, total=rows, unit=" rows", unit_scale=True, delay=_DELAY_SECONDS, leave=False
    ) as bar:
        for chunk in chunks:
            count = len(chunk["@slot"])
            yield chunk
            bar.update(count)
