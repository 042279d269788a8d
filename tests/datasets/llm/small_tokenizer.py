"""A tokenizer of six words, and records in them."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

PAIRS = [
    {"prompt": "a b c ", "completion": "d e"},
    {"prompt": "a ", "completion": "f"},
    {"prompt": "<s> b ", "completion": "c </s>"},
]
BOS, EOS, A, B, C, D, E, F = range(8)
X = -100


def small(words="a b c d e f"):
    """It adds BOS, and has no padding token."""
    vocabulary = {word: n for n, word in enumerate(["<s>", "</s>", *words.split()])}
    backend = Tokenizer(models.WordLevel(vocabulary, "a"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
