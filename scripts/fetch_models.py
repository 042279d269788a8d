"""Puts the models that the tests use in Hugging Face's cache. The tests themselves stay offline."""

import sys

from huggingface_hub import snapshot_download

TOKENIZER = ["*.json", "*.txt", "*.jinja"]
MODELS = {
    "distilbert/distilgpt2": [*TOKENIZER, "model.safetensors"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": TOKENIZER,
}

if __name__ == "__main__":
    for name, files in MODELS.items():
        try:
            snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"])
        except Exception as error:  # Each client and proxy fails in its own way.
            print(f"The tests that need {name} will be skipped: {error!r:.200}", file=sys.stderr)
