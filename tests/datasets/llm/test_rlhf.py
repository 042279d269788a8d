import copy

import pytest
import torch
from tensordict import TensorDict
from transformers import GenerationConfig, GPT2Config, GPT2LMHeadModel

import replaystore as rs
from replaystore_llm import (
    AdaptiveKLController,
    ConstantKLController,
    RolloutFromModel,
)


def test_the_adaptive_controller_takes_divergences_not_rewards():
    model = torch.nn.Identity()
    controller = AdaptiveKLController(init_kl_coef=0.5, target=10, horizon=4, model=model)
    assert controller.update([10.0, 12.0]) == pytest.approx(0.5 * 1.05)
    assert controller.update(torch.tensor([99.0])) == pytest.approx(0.525 * 1.05)
    assert controller.update([0.0] * 100) == pytest.approx(0.55125 * 0.8)
    with pytest.raises(rs.ConfigError, match="NaN"):
        controller.update([float("nan")])
    assert controller.update([]) == model.kl_coef == pytest.approx(0.441)


def test_the_constant_controller():
    model = torch.nn.Identity()
    controller = ConstantKLController(kl_coef=0.3, model=model)
    model.kl_coef = 9
    assert (
        controller.update([5.0]) == model.kl_coef == ConstantKLController(model=model).coef == 0.3
    )
    with pytest.raises(rs.ConfigError, match="None"):
        ConstantKLController()


EOS, STEPS = 2, 5
# An end token inside a prompt, padding on either side, and a reference answer after each prompt.
BATCH = {
    "input_ids": torch.tensor([[1, EOS, 3, 4, 5], [4, 5, 0, 0, 0], [0, 0, 3, 1, 1]] * 8),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]] * 8),
    "prompt_rindex": torch.tensor([3, 1, 4] * 8),
}
PROMPTS, REFERENCE_SCORES = [[1, EOS, 3], [4], [3, 1]] * 8, [15, 9, 5] * 8


@pytest.fixture
def models():
    """Six tokens, so that some completions end early and some do not. Dropout is on."""
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.2}
    config = GPT2Config(vocab_size=6, bos_token_id=EOS, eos_token_id=EOS, **sizes)
    return GPT2LMHeadModel(config), GPT2LMHeadModel(config)


def token_sum(input_ids, attention_mask):
    return None, (input_ids * attention_mask).sum(1)


def log_probs(model, prompt, completion):
    logits = copy.deepcopy(model).eval()(torch.tensor([prompt + completion])).logits[0].detach()
    return logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(completion)), completion]


def test_each_row_of_a_rollout_against_the_models(models):
    rollout = RolloutFromModel(*models, token_sum, 0.5, STEPS, score_clip=6)
    rows = rollout.rollout_from_data(BATCH)
    assert models[0].training
    assert rows["next", "input_ids"].shape == (24, 5 + STEPS)  # Once, not once a token.
    assert set(rows["next", "terminated"].flatten().tolist()) == {False, True}
    for row, prompt, reference in zip(rows, PROMPTS, REFERENCE_SCORES, strict=True):
        made, after = row["action"][row["action_mask"]].tolist(), row["next"]
        rest = [0.0] * (STEPS - len(made))
        assert row["input_ids"][row["attention_mask"]].tolist() == prompt
        assert after["input_ids"][after["attention_mask"]].tolist() == prompt + made
        assert EOS not in made[:-1]
        assert made[-1] == EOS or not rest
        flags = [after[key].item() for key in ("done", "terminated", "truncated")]
        assert flags == [True, made[-1] == EOS, made[-1] != EOS]
        score = max(-6, min(6, sum(prompt + made) - reference))
        assert after["reward_raw"][:, 0].tolist() == [0] * (len(made) - 1) + [score] + rest
        policy, ref = (log_probs(model, prompt, made) for model in models)
        assert row["sample_log_prob"].tolist() == pytest.approx(policy.tolist() + rest, abs=1e-5)
        penalty = (0.5 * (ref - policy)).tolist() + rest
        assert after["reward_kl"][:, 0].tolist() == pytest.approx(penalty, abs=1e-5)
        assert after["reward"].equal(after["reward_raw"] + after["reward_kl"])
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 24})
    buffer.extend(rows)
    assert (buffer[:] == rows).all()


def test_every_completion_may_end_at_once(models):
    rollout = RolloutFromModel(*models, token_sum, max_new_tokens=STEPS, eos_token_id=range(6))
    rows = rollout.rollout_from_data(TensorDict(BATCH, [24]))
    assert rows["action_mask"].tolist() == [[True, False, False, False, False]] * 24
    assert rows["next", "terminated"].all()


def test_the_scheduler_gets_each_completions_divergence_even_after_a_resume(models):
    def make():
        scheduler = AdaptiveKLController(init_kl_coef=0.5, target=1e-3, horizon=48)
        return RolloutFromModel(*models, token_sum, max_new_tokens=STEPS, kl_scheduler=scheduler)

    rollout, resumed = make(), make()
    rollout.rollout_from_data(BATCH)
    rollout.step_scheduler()
    assert rollout.kl_coef == pytest.approx(0.55)
    rollout.rollout_from_data(BATCH)
    resumed.load_state_dict(rollout.state_dict())
    resumed.step_scheduler()
    assert resumed.kl_coef == pytest.approx(0.605)


def test_rollouts_that_cannot_be_made(models):
    rollout = RolloutFromModel(*models, lambda **_: torch.ones(2), max_new_tokens=STEPS)
    with pytest.raises(rs.ConfigError, match="one score"):
        rollout.rollout_from_data(BATCH)
    with pytest.raises(rs.ConfigError, match="at least one token"):
        rollout.generate(BATCH | {"prompt_rindex": torch.ones(24).long()})
    with pytest.raises(rs.ConfigError, match="num_beams"):
        rollout.generate(BATCH, GenerationConfig(num_beams=2))
    with pytest.raises(rs.ConfigError, match="16 positions"):
        RolloutFromModel(*models, token_sum).generate(BATCH)


def test_logprobs_of_labels():
    logits = torch.tensor([[[0.25, 0.75], [0.9, 0.1]]]).log()
    found = RolloutFromModel.logprobs_of_labels(logits, torch.tensor([[1, 0]]))
    torch.testing.assert_close(found.exp(), torch.tensor([[0.75, 0.9]]))


def test_the_models_own_sampling_settings_are_not_used():
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, eos_token_id=0))
    model.generation_config.min_p = 1.0
    ones = torch.ones(1, 2, dtype=torch.long)
    batch = {"input_ids": ones, "attention_mask": ones, "prompt_rindex": torch.tensor([2])}
    _, log_probs, _ = RolloutFromModel(model, model, None, max_new_tokens=1).generate(batch)
    assert log_probs.item() < -1
