"""Train DQN on CartPole with TorchRL's Collector, DQNLoss and Trainer, over a replaystore buffer.

    python examples/torchrl_dqn.py [--frames 12000] [--seed 0]

The buffer supplies prioritized draws and three-step returns, which the loss reads from the batch.
"""

import argparse

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers import ReplayBufferTrainer, Trainer

import replaystore as rs
from replaystore_torchrl import as_buffer

FRAMES_PER_BATCH = 100
WARM_UP = 1000


def evaluate(actor: QValueActor, episodes: int = 3) -> float:
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    env.set_seed(1000)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return sum(len(env.rollout(500, actor)) for _ in range(episodes)) / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)

    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    env.set_seed(arguments.seed)
    network = MLP(4, 2, num_cells=[128, 128], activation_class=torch.nn.ReLU)
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec)
    explore = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=3000)
    collector = Collector(
        env,
        TensorDictSequential(actor, explore),
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=arguments.frames,
        init_random_frames=WARM_UP,
        auto_register_policy_transforms=False,
    )

    buffer = rs.ReplayBuffer(
        {"type": "tensor", "capacity": 50_000},
        sampler="prioritized",
        n_step=3,
        gamma=0.99,
        batch_size=128,
        seed=arguments.seed,
    )

    loss = DQNLoss(actor, action_space=env.action_spec, double_dqn=True)
    loss.make_value_estimator(gamma=0.99)
    target = SoftUpdate(loss, tau=0.02)
    trainer = Trainer(
        collector=collector,
        total_frames=arguments.frames,
        frame_skip=1,
        optim_steps_per_batch=25,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=1e-3),
        progress_bar=False,
    )
    ReplayBufferTrainer(as_buffer(buffer)).register(trainer)

    def report() -> None:
        print(f"{len(buffer):6} frames: return {evaluate(actor):.0f}")

    def after_batch(batch: TensorDictBase) -> None:
        explore.step(batch.numel())
        if buffer.write_count % 2000 == 0:
            report()

    trainer.register_op("post_optim", target.step)
    trainer.register_op("batch_process", after_batch)
    report()
    trainer.train()


if __name__ == "__main__":
    main()
