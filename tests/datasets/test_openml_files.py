"""Local CSV, ARFF and parquet."""

import gzip
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import replaystore as rs

CSV = "größe,city,n,label\n1.234,Zürich,1000,yes\n-0.5,東京,7,no\n"
GERMAN = CSV.replace(",", ";").replace(".", ",")
ROWS = ([[1.234, 0, 1000], [-0.5, 1, 7]], [1, 0])
HEAD = "@relation r\n@attribute a numeric\n@attribute label {y,n}\n@data\n"
EXACT = {"X": {"dtype": "float64"}}


@pytest.fixture
def load(tmp_path):
    def load(content, name="a.csv", **options):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), tmp_path / name, row_group_size=2)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        options = {"target": "label", "schema": EXACT} | options
        return rs.load_dataset("openml", path=tmp_path / name, **options)

    return load


def rows(data):
    x = [[None if math.isnan(value) else value for value in row] for row in data[:]["X"].tolist()]
    return x, data[:]["y"].tolist()


def details(data):
    return data.storage.metadata.details


def test_real_parquet(samples):
    path, target = samples / "openml/files/abalone.pq", "Class_number_of_rings"
    data, raw = rs.load_dataset("openml", path=path, target=target), pq.read_table(path)
    x, y, names = data[:]["X"], data[:]["y"], details(data)["categories"]
    assert (x.shape, x.dtype, y.dtype) == ((4177, 8), torch.float32, torch.int64)
    assert x[:, 1].double().sum().item() == pytest.approx(2188.715)
    assert [names["Sex"][code] for code in x[:, 0].long()] == raw["Sex"].to_pylist()
    assert [names[target][code] for code in y] == raw[target].to_pylist()


def test_real_arff(samples):
    data = rs.load_dataset("openml", path=samples / "openml/files/anneal.arff", target="class")
    x, about = data[:]["X"], details(data)
    missing = sum(
        (column == len(names) - 1).sum()
        for name, column in zip(about["columns"], x.T, strict=True)
        if None in (names := about["categories"].get(name, []))
    )
    assert (x.shape, missing + x.isnan().sum()) == ((898, 38), 22175)


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        GERMAN,
        ("Messwerte, Mai\n\n" + GERMAN + ";;;\n").replace("\n", "\r\n").encode("utf-16"),
        CSV.replace("label", "LABEL").replace(",", " , ").replace("-", "\N{MINUS SIGN}"),
        "," + CSV.replace("\n1", "\n0,1").replace("\n-", "\n1,-"),
        gzip.compress(CSV.encode("utf-8-sig"), mtime=0),
    ],
    ids=["clean", "german", "excel", "typed", "pandas", "gzip"],
)
def test_csv_as_people_save_it(load, content):
    data = load(content)
    assert rows(data) == ROWS
    assert details(data)["columns"] == ["größe", "city", "n"]
    assert details(data)["categories"]["city"] == ["Zürich", "東京"]


@pytest.mark.parametrize(
    ("content", "decimal", "values"),
    [
        ('a,label\n"1,000",y\n"1,234,567.5",y\n', ".", [1000, 1234567.5]),
        ('a,label\n"1,000",y\n2,y\n', ",", [1, 2]),
        ("a;label\n1.000;y\n-1\xa0234,5;y\n", ",", [1000, -1234.5]),
        ("a,label\n1.000,y\n+1E3,y\n.5,y\n", None, [1, 1000, 0.5]),
        ("a,label\nNA,y\n?,y\n,y\nNaN,y\n-inf,y\n", None, [None] * 4 + [-math.inf]),
    ],
)
def test_numbers(load, content, decimal, values):
    assert rows(load(content, decimal=decimal))[0] == [[value] for value in values]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,label\n2.5,y\n"1,000",n\n', "line 3: '1,000' in 'a' may have a mark for thousands"),
        ("a;label\n2;y\n1,000;n\n", "line 3: '1,000' in 'a' may have a mark"),
        ("a;label\n2,5;y\n1.000;n\n", "line 3: '1.000' in 'a' may have a mark"),
        ("a;label\n2;y\n1.000;n\n", "line 3: '1.000' in 'a' may have a mark"),
        ("a;label\n2,5;y\n2.5;n\n", "line 2: '2,5' in 'a' has a decimal comma, but line 3"),
        ("a,label\n2,y\n1,000,n\n", "line 3: the header on line 1 has 2 columns"),
        ("a,label\n2,y\n1O,n\n", "line 3: '1O' in 'a' is text, but line 2 has the number '2'"),
        ("a,label\n$2.50,y\n", "line 2: '$2.50' in 'a' is not a plain number"),
        ("a,label\n12 kg,y\n3.5 kg,n\n", "line 2: '12 kg' in 'a' is not a plain number"),
        ("a,label\n12 %,y\n", "line 2: '12 %' in 'a' is not a plain number"),
        ("a,label\n2024-01-02,y\n", "line 2: '2024-01-02' in 'a' is not a plain number"),
        ("a,label\n1,y\n2,\n", "line 3: 'label' is missing"),
        ("a,a,label\n1,2,y\n", "two columns named 'a'"),
        ("a,lable\n1,y\n", "no column 'label'. The nearest are 'lable'"),
        ("label\ny\n", "no column left for X"),
        ("a,label\n", "it has no rows"),
        (gzip.compress(b"a,label\n1,y\n2\n", mtime=0), "line 3: the header"),
        ("version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (b"PAR1 and no more", "Parquet"),
        (HEAD + "1,y\n2\n", "line 6: 1 values for 2 attributes"),
        (HEAD + "1,maybe\n", "line 5: 'maybe' in 'label' is not one of its declared"),
        (HEAD + "'1,000',y\n", "line 5: '1,000' in 'a' is not a number"),
        (HEAD + "1,'y\n", "line 5: cannot read a value"),
        (HEAD + "{0 1, 1 n", "line 5: the sparse row has no closing brace"),
        (HEAD + "{2 1}", "line 5: the index 2"),
        (HEAD + "1,y,{3}", "line 5: the row has a weight"),
        (HEAD.replace("numeric", "relational"), "line 2: the type 'relational'"),
        (HEAD.replace("numeric", "date"), "'a' holds dates"),
        (HEAD.replace("@data", ""), "has no @data line"),
        ({"a": [[1]], "label": [1]}, "the column 'a' holds list"),
        ({"a": [1, 2, 3], "label": [1, 2, None]}, "row 2: 'label' is missing"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(load, tmp_path, cache, content, message):
    with pytest.raises(rs.ReplayStoreError) as caught:
        load(content, "table")
    assert message in str(caught.value)
    assert str(tmp_path / "table") in str(caught.value)
    assert not [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size]


def test_text_stays_text(load):
    data = load("zip,land,label\n007,NA,10\n7,,2\nx,DE,2\n", categorical=["ZIP", "label"])
    assert rows(data) == ([[0, 1], [1, 2], [2, 0]], [1, 0, 0])
    assert details(data)["categories"] == {
        "zip": ["007", "7", "x"],
        "land": ["DE", "NA", None],
        "label": ["2", "10"],
    }


def test_one_accent_is_one_category_and_letter_case_is_reported(load, caplog):
    data = load("a,label\nZ\xfcrich,yes\nZu\u0308rich,Yes\n")
    assert rows(data) == ([[0], [0]], [1, 0])
    assert "'Yes' and 'yes' in 'label' are counted as two" in caplog.text


def test_targets(load):
    y = load(CSV, target="n", schema={})[:]["y"]
    assert (y.tolist(), y.dtype) == ([1000, 7], torch.float32)
    assert rows(load(CSV, target=["label", "n"], ignore="city")) == (
        [[1.234], [-0.5]],
        [[1, 1000], [0, 7]],
    )
    assert list(load(CSV, target=[])[:].keys()) == ["X"]
    with pytest.raises(rs.ConfigError, match=r"target=.*It has 'größe', 'city'"):
        load(CSV, target=None)


def test_missing_values(load):
    content = "a,b,label\n1,x,y\n,x,y\n3,?,n\n5,z,n\n"
    assert rows(load(content))[0] == [[1, 0], [None, 0], [3, 2], [5, 1]]
    data = load(content, missing="drop", standardize=True, one_hot=True)
    assert rows(data) == ([[-1, 1, 0], [1, 0, 1]], [1, 0])
    assert details(data)["columns"] == ["a", "b=x", "b=z"]
    assert details(data)["scaling"] == {"a": {"mean": 3, "scale": 2}}
    assert details(data)["dropped_rows"] == 2
    with pytest.raises(rs.ConfigError, match="line 3: 'a' is missing"):
        load(content, missing="error")
    with pytest.raises(rs.ConfigError, match="line 2: 'a' is infinite"):
        load("a,label\ninf,y\n", standardize=True)


def test_arff_syntax(load):
    content = """% it's a comment
@RELATION 'a b'
@Attribute 'a b'\tREAL % another
@attribute "note" STRING
@ATTRIBUTE label{ y , 'n, o', "50% \\"so\\"", '?', unused}
@DATA
1.5 , 'it\\'s' , "50% \\"so\\"" % trailing

?,'a % b','?'
{1 'x, y', 2 'n, o'}
{0 ?}
{}
"""
    data = load(content.replace("\n", "\r\n").encode("utf-8-sig"), "a.arff")
    assert details(data)["categories"] == {
        "note": ["a % b", "it's", "x, y", None],
        "label": ['50% "so"', "?", "n, o", "unused", "y"],
    }
    assert rows(data) == ([[1.5, 1], [None, 0], [0, 2], [None, 3], [0, 3]], [0, 1, 2, 4, 4])


def test_parquet_types(load):
    coded = pa.DictionaryArray.from_arrays([2, 0, None], ["c", "unused", "a"])
    table = {"f": [0.5, math.nan, None], "b": [True, False, True], "d": coded, "label": [10, 9, 10]}
    data = load(table, "a.parquet", categorical="label")
    assert rows(data) == ([[0.5, 1, 0], [None, 0, 1], [None, 1, 3]], [1, 0, 1])


def test_codes_and_scales_span_blocks(load, monkeypatch):
    monkeypatch.setattr("replaystore_openml._tables.BLOCK_CELLS", 30)
    monkeypatch.setattr("replaystore_openml._encoding._BATCH_VALUES", 8)
    numbers, codes = np.random.default_rng(0).normal(1e6, 3, 45), np.arange(45)[::-1] // 9
    lines = (f"{number},{'abcde'[code]},y" for number, code in zip(numbers, codes, strict=True))
    x, raw = load("a,b,label\n" + "\n".join(lines), standardize=True)[:]["X"], np.c_[numbers, codes]
    np.testing.assert_allclose(x, (raw - raw.mean(0)) / raw.std(0), atol=1e-8)


@pytest.mark.parametrize("text", ["1,2\n3,4\n", "a,b\n1,2,3\n4,5,6\n", "a\n1,5\n2,5\n"])
def test_a_row_of_numbers_is_not_taken_for_the_header(load, text):
    with pytest.raises(rs.CorruptionError, match=r"line \d would be the header"):
        load(text, target=[])
    assert load(",0,1\n0,5,6\n", "pandas.csv", target=[])[:]["X"].tolist() == [[5, 6]]


def test_numbers_as_categories_are_still_read_as_numbers(load):
    text = "a;label\nNA;10,5\nNA;NA\nx;2,5\nx;2\n"
    data = load(text, categorical=["a", "label"], missing="drop")
    assert rows(data) == ([[0], [1], [1]], [2, 1, 0])
