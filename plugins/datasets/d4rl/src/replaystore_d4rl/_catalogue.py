"""D4RL's ids, with each one's file and its environment's step limit."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

HOME = "http://rail.eecs.berkeley.edu/datasets/offline_rl"


class Listing(NamedTuple):
    path: str
    #: Where D4RL's own loader cuts a file that has no `timeouts`.
    limit: int | None = None


_Found = Iterator[tuple[str, str, int | None]]
_WALKERS = ("halfcheetah", "hopper", "walker2d", "ant")
_QUALITIES = ("random", "medium", "expert", "medium-replay", "medium-expert")


def _locomotion() -> _Found:
    for env, quality in product(_WALKERS, (*_QUALITIES, "full-replay")):
        stem = f"{env}_{quality.replace('-', '_')}"
        for v in ("v1", "v2"):
            yield f"{env}-{quality}-{v}", f"gym_mujoco_{v}/{stem}-{v}", 1000
        if quality in _QUALITIES:
            yield f"bullet-{env}-{quality}-v0", f"bullet/bullet-{stem}", 1000
            first = f"{env.removesuffix('2d')}_mixed" if quality == "medium-replay" else stem
            yield f"{env}-{quality}-v0", f"gym_mujoco/{first}", 1000
    yield "ant-random-expert-v0", "gym_mujoco/ant_random_expert", 1000


def _adroit() -> _Found:
    for task, limit in {"pen": 100, "hammer": 200, "door": 200, "relocate": 200}.items():
        first = {
            "human": "v0_demos_clipped",
            "expert": "v0_expert_clipped",
            "cloned": "demos-v0-bc-combined",
        }
        for quality, stem in first.items():
            yield f"{task}-{quality}-v0", f"hand_dapg/{task}-{stem}", limit
            yield f"{task}-{quality}-v1", f"hand_dapg_v1/{task}-{quality}-v1", limit
        yield f"{task}-human-longhorizon-v0", f"hand_dapg/{task}-{first['human']}", None


def _maze2d() -> _Found:
    rewards = {"": "sparse", "-dense": "dense"}
    limits = {"open": (150, 150), "umaze": (150, 300), "medium": (250, 600), "large": (600, 800)}
    for size, (old, new) in limits.items():
        yield f"bullet-maze2d-{size}-v0", f"bullet/bullet-maze2d-{size}-sparse", new
        for suffix, reward in rewards.items():
            yield f"maze2d-{size}{suffix}-v0", f"maze2d/maze2d-{size}-{reward}", old
            for maze in (size, f"eval-{size}") if size != "open" else ():
                yield f"maze2d-{maze}{suffix}-v1", f"maze2d/maze2d-{maze}-{reward}-v1", new


def _antmaze() -> _Found:
    def stem(maze: str, starts: bool, goals: bool) -> str:
        return f"Ant_maze_{maze}_noisy_multistart_{starts}_multigoal_{goals}_sparse"

    for size, maze in {"umaze": "u-maze", "medium": "big-maze", "large": "hardest-maze"}.items():
        small = size == "umaze"
        limit = 700 if small else 1000
        for diverse in (False, True):
            name = size + ("-diverse" if diverse else "" if small else "-play")
            starts = diverse or not small
            yield f"antmaze-{name}-v0", f"ant_maze_new/{stem(maze, starts, diverse)}", limit
            yield f"antmaze-{name}-v1", f"ant_maze_v1/{stem(size, starts, diverse)}", limit
            yield f"antmaze-{name}-v2", f"ant_maze_v2/{stem(maze, starts, diverse)}_fixed", limit
            # D4RL registers the two larger evaluation mazes with play and diverse swapped.
            evaluation = stem(f"{size}_eval", True, diverse == small)
            yield f"antmaze-eval-{name}-v0", f"ant_maze_new/{evaluation}", limit


def _others() -> _Found:
    # Kitchen's `terminals` mark every demonstration's end, so counting would only add false ones.
    yield "kitchen-complete-v0", "kitchen/mini_kitchen_microwave_kettle_light_slider-v0", None
    yield "kitchen-partial-v0", "kitchen/kitchen_microwave_kettle_light_slider-v0", None
    yield "kitchen-mixed-v0", "kitchen/kitchen_microwave_kettle_bottomburner_light-v0", None
    yield "minigrid-fourrooms-v0", "minigrid/minigrid4rooms", None
    yield "minigrid-fourrooms-random-v0", "minigrid/minigrid4rooms_random", None
    for road in ("ring", "merge"):
        yield f"flow-{road}-random-v0", f"flow/flow-{road}-v0-random", None
        yield f"flow-{road}-controller-v0", f"flow/flow-{road}-v0-idm", None
    yield "carla-lane-v0", "carla/carla_lane_follow_flat-v0", 250
    yield "carla-lane-render-v0", "carla/carla_lane_follow-v0", 250
    yield "carla-town-v0", "carla/carla_town_subsamp_flat-v0", 1000
    yield "carla-town-full-v0", "carla/carla_town_flat-v0", 1000
    yield "carla-town-render-v0", "carla/carla_town_flat-v0", 1000


CATALOGUE = {
    name: Listing(f"{path}.hdf5", limit)
    for family in (_locomotion, _adroit, _maze2d, _antmaze, _others)
    for name, path, limit in family()
}


def file_name(dataset_id: str) -> str:
    return CATALOGUE[dataset_id].path.rpartition("/")[2]
