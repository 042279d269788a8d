"""The `llm` source without a tokenizer: files, splits and formats."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaystore as rs

PAIRS = [
    {"prompt": 'Où est "東京"?\n', "completion": " 007; 1,5"},
    {"prompt": "NA", "completion": "[1]\u2028"},
]
ASK, YES, NO = (
    {"role": role, "content": text}
    for role, text in [("user", "Well?"), ("assistant", "Yes."), ("assistant", "No.")]
)


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_csv(records, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_arrow(records, new):
    table, sink = pa.Table.from_pylist(records), io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = lines(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows(*dataset_id, **options):
    data = rs.load_dataset("llm", *dataset_id, **options)
    columns = {key: value.tolist() for key, value in data[:].items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


FILES = {
    "a.jsonl": lines(PAIRS),
    "lines.json": lines(PAIRS),
    "array.json": json.dumps(PAIRS, indent=2),
    "one_line.jsonl": json.dumps(PAIRS),
    "pretty.jsonl": "\n".join(json.dumps(pair, indent=1) for pair in PAIRS),
    "windows.jsonl": "\ufeff\r\n" + lines(PAIRS).replace("\n", "\r\n\r\n"),
    "wide.jsonl": lines(PAIRS).encode("utf-16"),
    "a.jsonl.gz": gzip.compress(lines(PAIRS).encode()),
    "a.csv": as_csv(PAIRS),
    "a.tsv": as_csv(PAIRS, delimiter="\t"),
    "excel.csv": "\ufeffMy prompts\r\n\r\n"
    + as_csv(PAIRS, delimiter=";").replace("prompt", "Prompt"),
    "a.parquet": as_arrow(PAIRS, pq.ParquetWriter),
    "stream.arrow": as_arrow(PAIRS, pa.ipc.new_stream),
    "file.arrow": as_arrow(PAIRS, pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_gives_the_same_rows(tmp_path, name):
    assert rows(path=write(tmp_path / name, FILES[name])) == PAIRS


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"Text": "a", "id": 3}, {}, {"text": "a"}),
        ({"prompt": "a", "answer": [4]}, {"keep": "answer"}, {"prompt": "a", "answer": [4]}),
        ({"prompt": "a", "label": "b"}, {}, {"prompt": "a", "completion": "b"}),
        ({"prompt": "a", "completion": "b"}, {"kind": "prompt"}, {"prompt": "a"}),
        (
            {"Q": "a", "text": "b", "chosen": "c", "rejected": "d"},
            {"rename": {"q": "prompt", "text": "completion"}},
            {"prompt": "a", "completion": "b"},
        ),
        (
            {"prompt": "a", "completion": "b", "label": "FALSE"},
            {},
            {"prompt": "a", "completion": "b", "label": False},
        ),
        (
            {"chosen": "It is blue", "rejected": "It is red"},
            {},
            {"prompt": "It is", "chosen": " blue", "rejected": " red"},
        ),
        (
            {"prompt": "Well?", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK]},
            {},
            {"prompt": [ASK], "chosen": [YES], "rejected": [NO], "tools": None},
        ),
        (
            {"prompt": [ASK], "completion": "Yes.", "tools": '[{"name": "f"}]'},
            {},
            {"prompt": [ASK], "completion": [YES], "tools": [{"name": "f"}]},
        ),
        ({"messages": json.dumps([ASK, YES])}, {}, {"messages": [ASK, YES], "tools": None}),
        (
            {"prompt": "a", "completions": ["b", "c"], "labels": [1, 0]},
            {},
            {"prompt": "a", "completions": ["b", "c"], "labels": [True, False]},
        ),
    ],
)
def test_formats(tmp_path, record, options, expected):
    assert rows(path=write(tmp_path / "a.jsonl", [record]), **options) == [expected]


def test_parquet_adds_no_fields_to_messages_and_images_are_left_out(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    records = [{"messages": [ASK, call], "images": [b"\x89PNG"]}]
    path = write(tmp_path / "a.parquet", as_arrow(records, pq.ParquetWriter))
    assert rows(path=path) == [{"messages": [ASK, call], "tools": None}]
    assert rs.load_dataset("llm", path=path).storage.metadata.details["ignored_columns"] == [
        "images"
    ]


def test_real_files(samples):
    folder = samples / "llm"
    nemo = folder / "nemo_aligner/dummy-dpo.jsonl"
    raw = [list(json.loads(line).values()) for line in nemo.read_text().splitlines()]
    assert [[r["prompt"], r["chosen"], r["rejected"]] for r in rows(path=nemo)] == raw
    (chat,) = rows(path=folder / "torchtune/chat_tiny.json")
    assert [m["role"] for m in chat["messages"]] == ["system", *["user", "assistant"] * 2]
    assert chat["messages"][-1] == {"role": "assistant", "content": "I agree."}
    (pair,) = rows(path=folder / "torchtune/hh_rlhf_tiny.json")
    assert pair["rejected"] == [{"role": "assistant", "content": "Take them off."}]
    assert [len(r["messages"]) for r in rows(path=folder / "oumi/oumi_format.jsonl")] == [2, 5]
    first = rows(path=folder / "oumi/vision_language_dpo_format.jsonl", keep="images")[0]
    assert first["prompt"] == [{"role": "user", "content": "What do you see in this image?"}]
    assert first["images"] == ["https://picsum.photos/200/300"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lines(PAIRS) + '\n{"prompt": "a', "line 4 is not valid JSON"),
        ("a.json", '\n[\n{"text": "a"},\n{"text" 1}]', "line 4 is not valid JSON"),
        ("a.jsonl", [*PAIRS, {"prompt": "a"}], r"line 3: .* needs \['completion'\]"),
        ("a.jsonl", [*PAIRS, {"prompt": "a", "completion": None}], "line 3: 'completion' should"),
        ("a.jsonl", [*PAIRS, {"prompt": [ASK], "completion": [NO]}], "line 3: some records"),
        ("a.jsonl", [{"messages": [{"content": "a"}]}], "line 1: .* needs a role"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* surrogate"),
        ("a.jsonl", [{"prompt": "", "completions": ["a"], "labels": [1, 1]}], "2 labels"),
        ("a.jsonl", [{"prompt": "a"}, *PAIRS], "line 2: this is completion data, after prompt"),
        ("a.jsonl", [{"question": "a"}], "rename="),
        ("a.jsonl", [{"prompt": "a", "chosen": "b", "rejectd": "c"}], "rename="),
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2: .*UTF-8"),
        ("a.csv", "prompt,completion,label\na,b,maybe\n", "line 2: 'label' should be true"),
        ("a.parquet", FILES["a.parquet"][:-20], "(?i)parquet"),
        ("a.arrow", FILES["stream.arrow"][:-20], "Cannot read"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-12], "Cannot read"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("a.jsonl", "\n", "no steps"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_files_are_named_and_leave_no_cache(tmp_path, cache, name, content, message):
    with pytest.raises((rs.CorruptionError, rs.ConfigError), match=message) as caught:
        rows(path=write(tmp_path / name, content))
    assert name in str(caught.value)
    assert not list(cache.rglob("*.bin"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"question": "prompt"}}, "no column 'question'"),
        ({"rename": {"prompt": "text", "completion": "text"}}, "two columns one name"),
        ({"keep": "score"}, "no column 'score'"),
        ({"keep": "prompt"}, "already use"),
        ({"max_length": 5}, "needs tokenizer="),
        ({"tokenizer": 5}, "a name, a folder"),
        ({"split": "test"}, "no split 'test'"),
        ({"min_words": 9}, "None of the 2 records"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(rs.ConfigError, match=message):
        rows(path=write(tmp_path / "a.jsonl", PAIRS), **options)


@pytest.mark.parametrize(
    ("wanted", "others", "options"),
    [
        (
            ["data/train-00000-of-00002-ab.json", "data/train-00001-of-00002.json"],
            ["data/test-00000-of-00001.json"],
            {},
        ),
        (
            ["data/train_sft-00000-of-00001.json"],
            ["data/train_gen-00000-of-00001.json"],
            {"split": "train_sft"},
        ),
        (
            ["valid1/data-00000-of-00001.json"],
            ["valid2/data-00000-of-00001.json", "valid1/state.json"],
            {"split": "valid1"},
        ),
        (["my_val.jsonl"], ["my_train.jsonl", "interval.jsonl"], {"split": "validation"}),
        (["contest.jsonl"], ["test.jsonl", "dataset_infos.json", "README.md"], {}),
        (["main/train.jsonl"], ["main/test.jsonl", "other/train.jsonl"], {"files": "main/*"}),
        (["train1.jsonl", "train10.jsonl", "train9.jsonl"], ["test1.jsonl"], {}),
        (["more.jsonl", "train.jsonl"], ["other.jsonl"], {"files": ["more.*", "train.*"]}),
    ],
)
def test_splits(tmp_path, wanted, others, options):
    for name in wanted + others:
        write(tmp_path / name, [{"text": name}])
    assert [row["text"] for row in rows(path=tmp_path, **options)] == wanted


@pytest.mark.parametrize(
    "numbers", [["00000-of-00002"], ["00000-of-00001", "00000-of-00002", "00001-of-00002"]]
)
def test_numbered_files_must_be_one_whole_series(tmp_path, numbers):
    for number in numbers:
        write(tmp_path / f"data/train-{number}.jsonl", PAIRS)
    with pytest.raises(rs.ConfigError, match=r"of data/train, but their names count.*files="):
        rows(path=tmp_path)
    assert rows(path=tmp_path, files="*-00000-of-00002*") == PAIRS


def test_an_id_is_looked_for_inside_a_mirror(tmp_path):
    write(tmp_path / "me/pairs/train.jsonl", PAIRS)
    assert rows("me/pairs", mirror=tmp_path) == PAIRS
    with pytest.raises(rs.DatasetNotFoundError, match="me/other"):
        rows("me/other", mirror=tmp_path)


def test_subsets_are_not_merged_unasked(tmp_path):
    for name in ("main/train.jsonl", "other/train.jsonl"):
        write(tmp_path / name, PAIRS)
    with pytest.raises(rs.ConfigError, match=r"several sets of files: main/.*other/"):
        rows(path=tmp_path)
    assert rows(path=tmp_path, files="*") == PAIRS * 2


def test_the_comparisons_preset_from_the_hub(tmp_path, hub):
    good, other = "TL;DR: a b c d", "TL;DR:  e f g h"
    answers = [(good, good), (good, other), (good, "TL;DR: short")]
    records = [{"prompt": "POST", "chosen": a, "rejected": b} for a, b in answers]
    write(tmp_path / "data/valid1-00000-of-00001.parquet", as_arrow(records, pq.ParquetWriter))
    write(tmp_path / "data/train-00000-of-00001.parquet", "not fetched")
    name = "CarperAI/openai_summarize_comparisons"
    hub.publish(name, tmp_path)
    assert rows(name, split="valid1") == [{"prompt": "POST\n", "chosen": good, "rejected": other}]
    details = rs.load_dataset("llm", name, split="valid1", download=False).storage.metadata.details
    assert (details["read"], details["filtered"]) == (3, 2)
    with pytest.raises(rs.ConfigError, match="train, valid1"):
        rows(name, split="valid")
    with pytest.raises(rs.ConfigError, match="CarperAI/openai_summarize_tldr"):
        rows("openai_summarize_tldr")


def test_no_separator_breaks_the_answers_common_start(tmp_path):
    write(tmp_path / "a.jsonl", lines([{"chosen": "A: It is", "rejected": "A: Indeed"}]))
    (row,) = rows(path=tmp_path / "a.jsonl", separator="\n")
    assert row["prompt"] + row["chosen"] == "A: It is"


def test_answers_that_repeat_the_prompt_loosely(tmp_path):
    system, spaced = {"role": "system", "content": "Be brief."}, ASK | {"content": "Well? "}
    record = {"prompt": [system, ASK], "chosen": [spaced, YES], "rejected": [spaced, NO]}
    write(tmp_path / "a.jsonl", lines([record]))
    (row,) = rows(path=tmp_path / "a.jsonl")
    assert (row["prompt"], row["chosen"], row["rejected"]) == ([system, spaced], [YES], [NO])


def test_a_preset_at_a_revision(tmp_path, hub):
    records = [{"prompt": "POST", "chosen": "a b c d e", "rejected": "f g h i j"}]
    write(tmp_path / "train.jsonl", lines(records))
    hub.publish(name := "CarperAI/openai_summarize_comparisons", tmp_path)
    assert rows(f"{name}@main")[0]["prompt"] == "POST\n"


@pytest.mark.parametrize("printed", [json.dumps, repr])
def test_messages_in_a_csv_answer_are_not_taken_for_text(tmp_path, printed):
    record = {"chosen": printed([ASK, YES]), "rejected": printed([ASK, NO])}
    write(tmp_path / "a.csv", as_csv([record]))
    with pytest.raises(rs.CorruptionError, match="line 2: 'chosen' looks like a list of messages"):
        rows(path=tmp_path / "a.csv")
