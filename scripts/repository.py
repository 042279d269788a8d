"""The distributions in this repository, found from its folders so that none is left out."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Distribution:
    folder: Path
    name: str
    requirements: list[Requirement]
    packages: list[str]


def read_distribution(folder: Path) -> Distribution:
    project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
    packages = sorted(file.parent.name for file in folder.glob("src/*/__init__.py"))
    if not packages:
        raise SystemExit(f"{folder} keeps no package in src/, where the checks look for its code.")
    requirements = [Requirement(line) for line in project["dependencies"]]
    return Distribution(folder, project["name"], requirements, packages)


def distributions_in(folder: Path) -> list[Distribution]:
    files = [*folder.glob("*/pyproject.toml"), *folder.glob("*/*/pyproject.toml")]
    return [read_distribution(file.parent) for file in sorted(files)]
