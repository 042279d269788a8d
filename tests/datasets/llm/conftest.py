from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache


def model_folder(name, file):
    path = try_to_load_from_cache(name, file)
    if not isinstance(path, str):
        pytest.skip(f"{name} is not downloaded; run scripts/fetch_models.py")
    return Path(path).parent


@pytest.fixture(scope="session")
def gpt2_folder():
    return model_folder("distilbert/distilgpt2", "model.safetensors")


@pytest.fixture(scope="session")
def chat_folder():
    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
