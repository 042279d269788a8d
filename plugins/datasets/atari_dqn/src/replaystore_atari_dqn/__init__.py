"""The `atari_dqn` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:AtariDqn"
    return [rs.Entry("dataset", "atari_dqn", target, "Atari DQN Replay datasets")]
