import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "behaviour_cloning.py"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the script, and gives the return that it reports after each phase."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return [float(found) for found in re.findall(r"return (\S+)", capsys.readouterr().out)]

    monkeypatch.setenv("REPLAYSTORE_DATASETS", str(tmp_path / "cache"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def test_the_clone_balances_the_pole_and_stays_good_online(run):
    untrained, cloned, mixed = run()
    assert untrained < 60
    assert min(cloned, mixed) > 120


def test_a_path_with_continuous_actions(run, tmp_path):
    import gymnasium as gym
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    spec = gym.make("Pendulum-v1", max_episode_steps=5).spec
    episode = EpisodeBuffer(
        observations=torch.ones(3, 3).double().numpy(),
        actions=torch.ones(2, 1).numpy(),
        rewards=[-1.0, -2.0],
        terminations=[False, False],
        truncations=[False, True],
    )
    MinariStorage.new(tmp_path / "data", env_spec=spec).update_episodes([episode])
    returns = run(str(tmp_path), "--updates", "8")
    assert len(returns) == 3
    assert all(-90 < value < 0 for value in returns)
