"""TorchRL's loaders and containers, over the `llm` source."""

from functools import partial

import pytest
import torch

import replaystore as rs
import replaystore_llm as llm

from .small_tokenizer import BOS, EOS, PAIRS, A, B, C, D, F, X, small


def test_recipes():
    tokenise = llm.TensorDictTokenizer(small(), max_length=3)
    assert tokenise({"text": "a"})["attention_mask"].tolist() == [1, 1, 0]
    batch = tokenise({"text": ["a b c", "d"]})
    assert (batch.shape, batch["input_ids"].tolist()) == ((2,), [[BOS, A, B], [BOS, D, EOS]])
    prompts = llm.PromptTensorDictTokenizer(small(), max_length=4)
    batch = prompts({"prompt": ["a b ", "a "], "label": ["c", "d"]})
    assert batch["input_ids"].tolist() == [[BOS, A, B, C], [BOS, A, D, EOS]]
    assert batch["prompt_rindex"].tolist() == [3, 2]
    assert batch["valid_sample"].tolist() == [False, True]


def test_the_loader_drops_overlong_rows_and_uses_the_tokenizer_class(saved):
    class Factory:
        from_pretrained = staticmethod(small)

    make = partial(
        llm.TokenizedDatasetLoader,
        "valid",
        5,
        saved(PAIRS, "valid.jsonl"),
        llm.PromptTensorDictTokenizer,
        from_disk=True,
        tokenizer_class=Factory,
        tokenizer_model_name="b a c d e f",
    )
    cached = make().load()
    assert cached["input_ids"].tolist() == [[BOS, B, F, EOS, EOS], [BOS, A, C, EOS, EOS]]
    hooked = make(pre_tokenization_hook=lambda records: records[::-1]).load()
    assert (hooked[torch.tensor([1, 0])] == cached).all()
    assert len(make(valid_size=1).load()) == 1


def test_prompt_data(saved):
    data = llm.PromptData.from_dataset("train", saved(PAIRS), 5, from_disk=True, tokenizer=small())
    assert data.labels[0].tolist() == [X, X, F, EOS, X]
    prompts = data.mask_label()
    assert prompts.input_ids.tolist() == [[BOS, A, EOS, EOS, EOS], [BOS, B, EOS, EOS, EOS]]
    assert prompts[0].attention_mask.tolist() == [1, 1, 0, 0, 0]
    assert data.logits is None


def test_get_dataloader(saved):
    class Own(llm.PromptData):
        @classmethod
        def from_dataset(cls, **options):
            return llm.PromptData.from_dataset(**options)[1:]

    get = partial(llm.get_dataloader, device="cpu", from_disk=True, tokenizer=small(), seed=0)
    endless = get(2, 8, llm.PromptData, dataset_name=saved(PAIRS), prefetch=1)
    assert [next(endless).input_ids.shape for _ in range(3)] == [(2, 8)] * 3
    (batch,) = get(2, 8, Own, dataset_name=saved(PAIRS), infinite=False)
    assert batch.prompt_rindex.tolist() == [2, 2]
    with pytest.raises(rs.ConfigError, match="only 3 rows"):
        get(4, 8, llm.PromptData, dataset_name=saved(PAIRS))
    answers = [("b b b b b", "c c c c c"), ("b b b b b", "b b b b b"), ("b b b b b", "c")]
    pairs = saved([{"prompt": "a", "chosen": x, "rejected": y} for x, y in answers])
    (batch,) = get(1, 9, llm.PairwiseDataset, dataset_name=pairs, infinite=False)
    assert isinstance(batch.chosen_data, llm.RewardData)
    assert batch.rejected_data.input_ids.tolist() == [[BOS, A, *[C] * 5, EOS, EOS]]
    batch.chosen_data.end_scores = torch.ones(1)
    assert batch[0].chosen_data.end_scores == 1


@pytest.mark.parametrize("size", [2, 20])
def test_small_and_large_batches_hold_the_stored_rows(saved, size):
    options = {"dataset_name": saved(PAIRS * 7), "from_disk": True, "tokenizer": small()}
    stored = llm.PromptData.from_dataset("train", max_length=8, **options)
    batch = next(llm.get_dataloader(size, 8, llm.PromptData, "cpu", seed=0, **options))
    assert all(any((row == other).all() for other in stored[:3]) for row in batch)


def test_a_used_up_iterator_does_not_spin():
    with pytest.raises(rs.ConfigError, match="nothing to repeat"):
        list(llm.create_infinite_iterator(iter([1])))
