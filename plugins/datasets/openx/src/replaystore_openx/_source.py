"""Open X-Embodiment, and any other RLDS dataset."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import replaystore as rs
from replaystore_datasets import Place, Source, reading
from replaystore_openx._ids import IDS
from replaystore_openx._listing import Listing, list_shards
from replaystore_openx._rlds import read_rlds
from replaystore_openx._tars import read_tar

_HUB = "hf://datasets/jxu124/OpenX-Embodiment"


class OpenX(Source):
    """RLDS episodes, from TFRecord files or from the tar files of the Hub's mirror."""

    class Options(Source.Options):
        split: str | None = None
        keep_last: bool = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._overrides: dict[str, Any] = {}
        self._warned = False

    def dataset_ids(self) -> Sequence[str]:
        return IDS

    def schema(self) -> Mapping[Any, Any]:
        return self._overrides

    def shards(self) -> Sequence[rs.Shard]:
        given = self.given
        listing = list_shards(given, self.options.split) if given else self._by_id()
        if missing := listing.missing:
            total = len(missing) + len(listing.shards)
            lack = f"{len(missing)} of {total} shards are missing, starting with {missing[0]}."
            if not given or not listing.shards:
                raise rs.DatasetNotFoundError(lack)
            warnings.warn(f"{lack} Loading the rest.", stacklevel=2)
        self.details = listing.details | {"missing_shards": len(missing)}
        self.licence = listing.licence
        return listing.shards

    def episodes(self, shard: rs.Shard, paths: Mapping[str, Path]) -> Iterator[Any]:
        if "tar" in paths:
            episodes = read_tar(paths["tar"])
        else:
            episodes = read_rlds(paths["records"], paths["features"], shard.details["records"])
        keep_last = self.options.keep_last
        for episode in episodes:
            with reading(episode.name):
                if not len(episode):
                    continue
                loses_reward = not keep_last and episode.ends_with("reward")
            if loses_reward and not self._warned:
                self._warned = True
                warnings.warn(
                    f"keep_last=False drops the reward on the last step of {episode.name}, which "
                    "is not zero. Many robot datasets have their only reward there.",
                    stacklevel=2,
                )
            self._overrides = episode.overrides()
            with reading(episode.name):
                yield from episode.pieces(keep_last)

    def _by_id(self) -> Listing:
        name = self.dataset_id
        place = self.home(_HUB) / name
        if name.partition("/")[0] in IDS or (self.options.mirror and _exists(place)):
            return list_shards(place, self.options.split)
        raise self.unknown_id()


def _exists(place: Place) -> bool:
    """A mirror may hold datasets of its owner's, beside the published ones."""
    try:
        return bool(place.files())
    except rs.DatasetNotFoundError:
        return False
