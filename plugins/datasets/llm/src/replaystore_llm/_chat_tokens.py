"""A batch of conversations as tensors of tokens."""

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict

import replaystore as rs
from replaystore_llm._templates import encode_chat, prepare, render


def tokenize_chats(
    tokenizer: Any,
    template: str,
    chats: Any,
    options: dict[str, Any],
    masked: bool,
    padding: bool | str,
    truncation: bool | str,
    max_length: int | None,
) -> Any:
    """Tokenise an object array of conversations. Without padding, a batch is a lazy stack."""
    if not hasattr(tokenizer, "pad_token_id"):
        raise rs.ConfigError(
            "Tokens need a tokenizer. With a processor, take the text and pass it, with the "
            "media, to the processor."
        )
    if padding not in (False, True, "longest", "max_length"):
        raise rs.ConfigError(
            f"padding= is True, False, 'longest' or 'max_length', not {padding!r}."
        )
    if truncation not in (False, True, "longest_first"):
        raise rs.ConfigError(f"truncation= is True or False, not {truncation!r}.")
    if not chats.size:
        raise rs.ConfigError("The batch has no conversations.")
    limit = tokenizer.model_max_length if max_length is None else max_length
    if limit < 1 or (padding == "max_length" and limit > 2**31):
        raise rs.ConfigError("Give a positive max_length.")
    rows = []
    for chat in chats.flat:
        row = _encode(tokenizer, template, chat, options, masked)
        if truncation:
            kept = slice(-limit, None) if tokenizer.truncation_side == "left" else slice(limit)
            row = {key: values[kept] for key, values in row.items()}
        rows.append(row)
    if not padding:
        return _stack([TensorDict(row, []) for row in rows], chats.shape)
    longest = max(len(row["input_ids"]) for row in rows)
    width = limit if padding == "max_length" else longest
    if longest > width:
        raise rs.ConfigError(
            f"A conversation has {longest} tokens, over max_length={width}. Pass truncation=True."
        )
    ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    fill = {"input_ids": next(token for token in ids if token is not None)}
    padded = {}
    for key in rows[0]:
        padded[key] = torch.full((len(rows), width), fill.get(key, 0))
        for line, row in zip(padded[key], rows, strict=True):
            start = width - len(row[key]) if tokenizer.padding_side == "left" else 0
            line[start : start + len(row[key])] = row[key]
    return (
        TensorDict(padded, [len(rows)]).reshape(chats.shape)
        if chats.ndim
        else TensorDict(padded, [1])[0]
    )


def _encode(
    tokenizer: Any, template: str, chat: Any, options: dict[str, Any], masked: bool
) -> dict[str, torch.Tensor]:
    masks = {}
    if masked:
        ids, masks["assistant_masks"] = encode_chat(tokenizer, chat, template=template, **options)
    else:
        text = render(tokenizer, template, prepare(tokenizer, template, chat), **options)
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    lists = {"input_ids": ids, "attention_mask": [1] * len(ids), **masks}
    return {key: torch.tensor(values, dtype=torch.int64) for key, values in lists.items()}


def _stack(rows: list[Any], shape: tuple[int, ...]) -> Any:
    if not shape:
        return rows[0]
    size = len(rows) // shape[0]
    members = [_stack(rows[at : at + size], shape[1:]) for at in range(0, len(rows), size)]
    return LazyStackedTensorDict(*members, stack_dim=0)
