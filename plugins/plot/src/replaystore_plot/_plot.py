"""The public function. The slow imports come after the checks, so a mistake is reported at once."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import replaystore as rs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    source: str | os.PathLike[str] | rs.ReplayBuffer | rs.Storage,
    output: str | os.PathLike[str] | None = None,
    *,
    reward_key: str | tuple[str | int, ...] | None = None,
    pixel_key: str | tuple[str | int, ...] | None = None,
    version: int | None = None,
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Figure:
    """Draw the episodes, sizes, priorities and frames of a checkpoint, a buffer or a storage.

    `output` is a .png, .svg or .pdf file, which is replaced only by a finished report. The two
    keys are found in the rows unless they are given. The other arguments are `rs.load`'s.
    """
    from replaystore_plot._output import checked_output, write_figure

    path = None if output is None else checked_output(output)
    if isinstance(source, str | os.PathLike):
        summary = rs.inspect(source, version=version, storage_options=storage_options)
        from replaystore_plot._saved import report_on_checkpoint

        keys = reward_key, pixel_key
        report = report_on_checkpoint(source, summary, keys, allow_pickle, storage_options)
    else:
        if version is not None or storage_options is not None:
            raise rs.ConfigError("version= and storage_options= apply only to a checkpoint's URL.")
        from replaystore_plot._live import report_on_live

        report = report_on_live(source, (reward_key, pixel_key))

    from replaystore_plot._figure import draw

    figure = draw(report)
    if path is not None:
        write_figure(figure, path)
    return figure
