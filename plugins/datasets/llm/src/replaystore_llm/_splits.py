"""Finds the files of one split in a repository or folder, by their names."""

import re
from pathlib import PurePosixPath

import replaystore as rs
from replaystore_datasets import Place

_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"}
_NOT_DATA = re.compile(r"(dataset_(dict|infos?)|state|config)\.json|cache-\w+\.arrow|\..*")
_NUMBERED = re.compile(r"(.+?)-(\d{5})-of-(\d{5})")
_SYNONYMS = [
    ("train", "training"),
    ("validation", "valid", "val", "dev"),
    ("test", "testing", "eval", "evaluation"),
]
_WORDS = "|".join(word for group in _SYNONYMS for word in group)
_SPLIT = re.compile(rf"(?<![a-z])(?:{_WORDS})\d?(?![a-z\d])|(?<![a-z])(?:{_WORDS})(?=\d\d)")


def suffix_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def split_files(place: Place, split: str | None, patterns: list[str]) -> dict[str, rs.DatasetFile]:
    found = place.files(*patterns)
    if not (alone := list(found) == [place.name]):
        suffixes = _SUFFIXES | {".txt"} if patterns else _SUFFIXES
        found = {
            name: file
            for name, file in found.items()
            if suffix_of(name) in suffixes and not _NOT_DATA.fullmatch(PurePosixPath(name).name)
        }
    splits: dict[str, list[str]] = {}
    for name in found:
        splits.setdefault(_split_of(name), []).append(name)
    if not splits:
        return {}
    # train1 is a split of its own, unless train10 shows that the digits number the files.
    for word in [word for word in splits if word]:
        if any(re.search(rf"{re.escape(word)}\d\d", name.lower()) for name in splits.get(word, ())):
            splits[word] += [name for n in range(10) for name in splits.pop(f"{word}{n}", ())]
    if (unnamed := splits.pop("", None)) and (patterns or "train" not in splits):
        splits.setdefault("train", []).extend(unnamed)
    names = sorted(splits[_choose(split, list(splits), place)])
    # Several folders are usually several datasets, and several formats are copies of one.
    groups = sorted({str(PurePosixPath(name).parent / f"*{suffix_of(name)}") for name in names})
    if len(groups) > 1 and not patterns:
        raise rs.ConfigError(
            f"{place} has several sets of files: {', '.join(groups[:12])}. Choose with files=, "
            f"such as files={groups[0] + '*'!r}, or take them all with files='*'."
        )
    if not alone and not patterns:
        _check_numbers(names, place)
    return {name: found[name] for name in names}


def _check_numbers(names: list[str], place: Place) -> None:
    """A gap would lose rows, and what is left of an earlier upload would repeat them."""
    series: dict[str, list[re.Match[str]]] = {}
    for match in filter(None, map(_NUMBERED.match, names)):
        series.setdefault(match[1], []).append(match)
    for stem, files in series.items():
        totals = sorted({int(match[3]) for match in files})
        if totals != [len(files)] or len({match[2] for match in files}) < len(files):
            raise rs.ConfigError(
                f"{place} has {len(files)} files of {stem}, but their names count "
                f"{' and '.join(map(str, totals))}. To load some all the same, name them in files=."
            )


def _split_of(name: str) -> str:
    *folders, file = name.lower().split("/")
    if numbered := _NUMBERED.match(file):
        if numbered[1] == "data" and folders:  # As `save_to_disk` writes it.
            return folders[-1]
        if _SPLIT.match(numbered[1]) or folders == ["data"]:
            return numbered[1]
    for folder in reversed(folders):
        if _SPLIT.fullmatch(folder):
            return folder
    words = _SPLIT.findall(file)
    return words[-1] if words else ""


def _choose(split: str | None, splits: list[str], place: Place) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    wanted = (split or "train").lower()
    synonyms = next((group for group in _SYNONYMS if wanted in group), ())
    for name in (wanted, *synonyms):
        if name in splits:
            return name
    raise rs.ConfigError(
        f"{place} has no split {wanted!r}. Give split= one of: {', '.join(sorted(splits))}."
    )
