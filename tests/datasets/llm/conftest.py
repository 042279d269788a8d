import json
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer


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


@pytest.fixture(scope="session")
def gpt2(gpt2_folder):
    return AutoTokenizer.from_pretrained(gpt2_folder)


@pytest.fixture(scope="session")
def smol(chat_folder):
    return AutoTokenizer.from_pretrained(chat_folder)


@pytest.fixture
def saved(tmp_path):
    def save(records, name="data.jsonl"):
        path, text = tmp_path / name, "\n".join(map(json.dumps, records))
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        return path

    return save
