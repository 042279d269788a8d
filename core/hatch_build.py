"""Makes an extra for each plugin, pointing at this repository's own copy of it.

None of the project's names is ours on a package index, so a bare name could fetch a stranger's.
"""

import os
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

REPOSITORY = Path(__file__).resolve().parent.parent
CORE = "replaystore-core"
TESTING = ["hypothesis>=6.100", "pytest>=8"]
# These have no wheel for Python 3.15 and do not build unaided, so there `all` leaves out the
# plugins that need them. Asking for such a plugin by name still tries.
BEHIND = {"h5py", "ray", "torchrl"}
BEFORE_THAT_PYTHON = 'python_version < "3.15"'


class Distribution(NamedTuple):
    folder: Path
    needs: list[str]


def find_distributions() -> dict[str, Distribution]:
    found = {}
    for pattern in ("core", "plugins/*", "plugins/datasets/*"):
        for file in REPOSITORY.glob(f"{pattern}/pyproject.toml"):
            project = tomllib.loads(file.read_text("utf-8"))["project"]
            needs = [Requirement(line).name for line in project["dependencies"]]
            found[project["name"]] = Distribution(file.parent, needs)
    return found


def with_siblings(name: str, distributions: dict[str, Distribution]) -> set[str]:
    """pip must meet each sibling's URL before some plugin asks for that sibling by name."""
    siblings = [need for need in distributions[name].needs if need in distributions]
    return {name}.union(*(with_siblings(sibling, distributions) for sibling in siblings))


def source_url(folder: Path) -> str:
    """pip keeps the wheel built from a git URL but deletes the clone, so name the origin."""
    temporary = re.compile(r"pip-(install|wheel|download|req-build)-")
    cloned_by_pip = any(map(temporary.match, (REPOSITORY.name, REPOSITORY.parent.name)))
    if not (cloned_by_pip and (REPOSITORY / ".git").exists()):
        return folder.as_uri()
    origin, commit = (
        subprocess.check_output(["git", *question], cwd=REPOSITORY, text=True).strip()
        for question in (["config", "remote.origin.url"], ["rev-parse", "HEAD"])
    )
    origin = origin.replace("file:///", "file://localhost/")  # pip 23 wants a host.
    return f"git+{origin}@{commit}#subdirectory={folder.relative_to(REPOSITORY).as_posix()}"


class PluginExtras(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        if Path(self.root, "PKG-INFO").exists():  # An sdist's metadata is already final.
            return
        distributions = find_distributions()

        def requirements(names: set[str]) -> list[str]:
            if os.environ.get("REPLAYSTORE_RELEASE") == "1":
                return [f"{name}=={metadata['version']}" for name in sorted(names)]
            return [f"{name} @ {source_url(distributions[name].folder)}" for name in sorted(names)]

        plugins = distributions.keys() - {CORE}
        behind = {name for name in plugins if BEHIND.intersection(distributions[name].needs)}
        everything = requirements(plugins - behind)
        everything += [f"{line} ; {BEFORE_THAT_PYTHON}" for line in requirements(behind)]
        metadata["optional-dependencies"] = {
            name.removeprefix("replaystore-"): requirements(
                with_siblings(name, distributions) - {CORE}
            )
            for name in sorted(plugins)
        } | {"all": everything, "testing": TESTING}
        if metadata["name"] != CORE:
            metadata["dependencies"] = requirements({CORE})
