"""The `llm` dataset source, and tools for language-model data.

Names are imported on first use, because this module is also the plugin's entry point.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import replaystore as rs

if TYPE_CHECKING:
    from replaystore_llm._containers import PairwiseDataset, PromptData, RewardData
    from replaystore_llm._history import History
    from replaystore_llm._kl import AdaptiveKLController, ConstantKLController
    from replaystore_llm._loaders import (
        TokenizedDatasetLoader,
        create_infinite_iterator,
        get_dataloader,
    )
    from replaystore_llm._messages import ContentBase
    from replaystore_llm._recipes import PromptTensorDictTokenizer, TensorDictTokenizer
    from replaystore_llm._rollout import RolloutFromModel
    from replaystore_llm._templates import add_chat_template
    from replaystore_llm._top_k import TopKRewardSelector

__all__ = [
    "AdaptiveKLController",
    "ConstantKLController",
    "ContentBase",
    "History",
    "PairwiseDataset",
    "PromptData",
    "PromptTensorDictTokenizer",
    "RewardData",
    "RolloutFromModel",
    "TensorDictTokenizer",
    "TokenizedDatasetLoader",
    "TopKRewardSelector",
    "add_chat_template",
    "create_infinite_iterator",
    "get_dataloader",
]

_HOMES = {
    "_containers": ["PairwiseDataset", "PromptData", "RewardData"],
    "_history": ["History"],
    "_kl": ["AdaptiveKLController", "ConstantKLController"],
    "_loaders": ["TokenizedDatasetLoader", "create_infinite_iterator", "get_dataloader"],
    "_messages": ["ContentBase"],
    "_recipes": ["PromptTensorDictTokenizer", "TensorDictTokenizer"],
    "_rollout": ["RolloutFromModel"],
    "_templates": ["add_chat_template"],
    "_top_k": ["TopKRewardSelector"],
}


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:Llm"
    return [rs.Entry("dataset", "llm", target, "Language-model datasets")]


if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
