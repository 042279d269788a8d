"""Reads the numbers back out of a figure, and plays episodes whose true values are known."""

from collections import defaultdict

import numpy as np
from matplotlib.text import Text


def panels(figure):
    return {axes.get_label(): axes for axes in figure.axes}


def words(artist):
    return "\n".join(text.get_text() for text in artist.findobj(Text))


def points(axes, label):
    """The value drawn for each episode of one series."""
    lines = [line for line in axes.lines if line.get_label() == label]
    return {int(x): float(y) for line in lines for x, y in line.get_xydata()}


def episodes(figure, prefix=""):
    """(return, length, whether it is drawn as whole) for each episode in order."""
    returns, lengths = (panels(figure)[prefix + name] for name in ("returns", "lengths"))
    found = {
        number: (points(returns, kind)[number], length, kind == "whole")
        for kind in ("whole", "partial")
        for number, length in points(lengths, kind).items()
    }
    return [found[number] for number in range(len(found))]


def bars(axes):
    labels = [label.get_text() for label in axes.get_yticklabels()]
    return dict(zip(labels, (bar.get_width() for bar in axes.patches), strict=True))


def frames(figure):
    return [np.rint(image.get_array() * 255) for image in panels(figure)["frames"].images]


def transitions(reward, done, **fields):
    return {**fields, "next": {"reward": reward, "done": np.asarray(done, bool)}}


def play(buffer, turns=60, writers=("a", "b")):
    """Interleave the writers' environments. Return what `episodes` should read."""
    rng, envs, log = np.random.default_rng(0), buffer.num_envs, []
    begun, steps = {}, defaultdict(int)
    for _ in range(turns):
        writer = writers[rng.integers(len(writers))]
        reward, done = rng.integers(-5, 9, (envs, 1)).astype("f4"), rng.random((envs, 1)) < 0.2
        buffer.add(transitions(reward, done, state=rng.random((envs, 3))), writer_id=writer)
        for env in range(envs):
            episode = begun.setdefault((writer, env), len(log))
            log.append((episode, reward[env, 0], done[env, 0]))
            steps[episode] += 1
            if done[env, 0]:
                del begun[writer, env]
    left = defaultdict(list)
    for episode, reward, done in log[-len(buffer) :]:
        left[episode].append((reward, done))
    return [
        (sum(reward for reward, _ in rows), len(rows), len(rows) == steps[episode] and rows[-1][1])
        for episode, rows in sorted(left.items())
    ]
