from ._containers import (
    PairwiseDataset as PairwiseDataset,
    PromptData as PromptData,
    RewardData as RewardData,
)
from ._history import History as History
from ._kl import (
    AdaptiveKLController as AdaptiveKLController,
    ConstantKLController as ConstantKLController,
)
from ._loaders import (
    TokenizedDatasetLoader as TokenizedDatasetLoader,
    create_infinite_iterator as create_infinite_iterator,
    get_dataloader as get_dataloader,
)
from ._messages import ContentBase as ContentBase
from ._recipes import (
    PromptTensorDictTokenizer as PromptTensorDictTokenizer,
    TensorDictTokenizer as TensorDictTokenizer,
)
from ._rollout import RolloutFromModel as RolloutFromModel
from ._templates import add_chat_template as add_chat_template
from ._top_k import TopKRewardSelector as TopKRewardSelector
