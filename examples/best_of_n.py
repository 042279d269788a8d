"""Best-of-n data: generate answers, score them and keep the best for each prompt.

Every round ends in a checkpoint. Run it again with the same folder, and it goes on from there.
"""

import argparse
from typing import Any

import torch
from tensordict import TensorDict
from transformers import AutoModelForCausalLM, AutoTokenizer

import replaystore as rs
from replaystore_llm import History, TopKRewardSelector

PROMPTS = ["The best thing about winter is", "A good teacher always", "My favourite meal is"]
CANDIDATES = 4


def generate(model: Any, tokenizer: Any, tokens: int) -> list[str]:
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    output = model.generate(
        **inputs, do_sample=True, max_new_tokens=tokens, pad_token_id=tokenizer.pad_token_id
    )
    new = output[:, inputs["input_ids"].shape[1] :]
    return list(tokenizer.batch_decode(new, skip_special_tokens=True))


def score(answer: str) -> float:
    """Stands in for a reward model: it likes long words, and dislikes repetition."""
    return float(sum(map(len, set(answer.lower().split()))))


def as_rows(answers: list[str]) -> Any:
    prompts = History.from_chats([[{"role": "user", "content": text}] for text in PROMPTS])
    replies = History.from_chats([[{"role": "assistant", "content": text}] for text in answers])
    rows = {
        "prompt": prompts,
        "history": prompts.extend(replies, inplace=False),
        "next": {
            "reward": torch.tensor([[score(answer)] for answer in answers]),
            "done": torch.ones(len(answers), 1, dtype=torch.bool),
        },
    }
    return TensorDict(rows, [len(answers)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="name or folder")
    parser.add_argument("--checkpoint", default="best-of-n", help="the folder to save in")
    parser.add_argument("--rounds", type=int, default=8, help="answers to each prompt, in all")
    parser.add_argument("--tokens", type=int, default=20, help="the longest answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model)

    # As the transform, the selector is saved with the buffer, undecided answers included.
    selector = TopKRewardSelector(CANDIDATES, topk_size=1, prompt_key="prompt")
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 10_000}, transform=selector)
    try:
        buffer.load(options.checkpoint)
        print(f"Resumed with {len(buffer)} answers kept and {selector.waiting} undecided")
    except rs.CheckpointNotFoundError:
        print("Starting afresh")

    for number in range(selector.seen // len(PROMPTS), options.rounds):
        torch.manual_seed(number)  # So that a resumed run gives the same answers.
        buffer.extend(selector.select(as_rows(generate(model, tokenizer, options.tokens))))
        buffer.save(options.checkpoint)

    for row in buffer[:]:
        print(f"{row['next', 'reward'].item():4.0f} {''.join(row['history'].content)!r}")


if __name__ == "__main__":
    main()
