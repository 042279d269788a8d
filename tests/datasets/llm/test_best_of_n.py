import runpy
import sys
from pathlib import Path

import replaystore as rs

SCRIPT = Path(__file__).parents[3] / "examples" / "best_of_n.py"


def test_a_resumed_run_keeps_the_best_answers(gpt2_folder, tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(SCRIPT))
    names, generate, given = example["main"].__globals__, example["generate"], []

    def record(*arguments):
        given.append(generate(*arguments))
        return given[-1]

    monkeypatch.setitem(names, "generate", record)
    for rounds in (3, 4):
        options = [gpt2_folder, "--checkpoint", tmp_path, "--rounds", rounds, "--tokens", 2]
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *map(str, options)])
        example["main"]()

    assert "Resumed with 0 answers kept and 9 undecided" in capsys.readouterr().out
    assert len(given) == 4
    best = [max(answers, key=example["score"]) for answers in zip(*given, strict=True)]
    assert best != given[-1]  # Some winner is from before the stop.
    selector = example["TopKRewardSelector"](4, 1, prompt_key="prompt")
    kept = rs.load(tmp_path, transform=selector)[:]["history"]
    assert kept.content == [list(pair) for pair in zip(example["PROMPTS"], best, strict=True)]
