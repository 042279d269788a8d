import re
import runpy
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "torchrl_dqn.py"


def test_dqn_learns_cartpole(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--frames", "4000", "--seed", "1"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    untrained, *later = map(float, re.findall(r"return (\S+)", capsys.readouterr().out))
    assert untrained < 30
    assert max(later) > 100
