"""The shared text readers, on files as people save them."""

import unicodedata

import pytest

import replaystore as rs
from replaystore_datasets import match_column, open_csv, open_text

CLEAN = 'prompt,réponse,n\n"Hi, you", 你好,007\n"two\nlines ""x""",NA,1.50\n'
NAMES = ["prompt", "réponse", "n"]
ROWS = [["Hi, you", " 你好", "007"], ['two\nlines "x"', "NA", "1.50"]]
SEMICOLONS = 'prompt;réponse;n\nHi, you; 你好;007\n"two\nlines ""x""";NA;1.50\n'


@pytest.fixture
def read(tmp_path):
    def read(text, saved="utf-8", **options):
        (tmp_path / "a.csv").write_bytes(text.encode(saved))
        with open_csv(tmp_path / "a.csv", **options) as table:
            return table.names, [cells for _, cells in table]

    return read


@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, saved, newline):
    assert read(CLEAN.replace("\n", newline), saved) == (NAMES, ROWS)


@pytest.mark.parametrize("expect", [[], ["PROMPT", "absent"]])
@pytest.mark.parametrize(
    "text",
    [
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "|"),
        "sep=;\n" + SEMICOLONS,
        "Prompts, second try\n" + SEMICOLONS,
        "Prompt\n" + CLEAN,
        '"Open quote\'s title",,\nExported,today,\n,,\n' + CLEAN,
        "# made by a script\n# on Monday\n# at noon\n# again\n" + CLEAN,
        "\n\n" + CLEAN.replace("007\n", "007\n\n , ,\n") + "\n,,\n",
        CLEAN.replace("n\n", "n,\n").replace("007", "007,,").rstrip(),
    ],
)
def test_layouts(read, text, expect):
    assert read(text, expect=expect) == (NAMES, ROWS)


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("a;b\n1,5;2,5\n3,5;4,5\n", ["a", "b"], [["1,5", "2,5"], ["3,5", "4,5"]]),
        ('a, b\n1, "x, y"\n', ["a", "b"], [["1", "x, y"]]),
        (",a\n0,x\n1,\n", ["", "a"], [["0", "x"], ["1", ""]]),
        ("a,b,c\n1,2,\n3,4,\n", ["a", "b", "c"], [["1", "2", ""], ["3", "4", ""]]),
        ("text\nwell, then\nyes, no\ntext\n", ["text"], [["well, then"], ["yes, no"], ["text"]]),
        ("My notes\ntext\none\n", ["text"], [["one"]]),
        ("Exported,today\n\ntext,n\nx,1\n", ["text", "n"], [["x", "1"]]),
        ("kind,n\nimage,1\ntext,2\n", ["kind", "n"], [["image", "1"], ["text", "2"]]),
        ("text,n\n", ["text", "n"], []),
    ],
)
def test_the_header_is_told_from_titles_and_data(read, text, names, rows):
    assert read(text, expect=["text"]) == (names, rows)


def test_lines_count_from_the_top_of_the_file(tmp_path):
    (tmp_path / "a.csv").write_text("Title\n\n" + SEMICOLONS + "\na;b;c\n" * 300, "utf-8")
    with open_csv(tmp_path / "a.csv") as table:
        assert (table.line, table.delimiter) == (3, ";")
        assert [line for line, _ in table] == [4, 5, *range(8, 608, 2)]


def test_a_long_cell(read):
    assert read(f"a,b\n{'x' * 200_000},1\n")[1] == [["x" * 200_000, "1"]]


def test_options_overrule_the_guesses(read):
    assert read("a:b\né,1:2\n", "cp1252", delimiter=":", encoding="cp1252")[1] == [["é,1", "2"]]
    assert read(CLEAN, "utf-8-sig", encoding="utf-8")[0] == NAMES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "a,b,1,000\n", "line 5: the header on line 1 has 3 columns, but this row has 4"),
        (CLEAN + "a,b", "line 5: the header on line 1 has 3 columns, but this row has 2"),
        (CLEAN + '"a,b,c\nd,e,f\n', "line 5: a quoted cell is not closed"),
        (CLEAN + '"a" b,c,d\n', "line 5: a quoted cell is not closed"),
        (CLEAN + "\ufeff" + CLEAN, "line 5: the header appears again"),
        (" \n\n", "is empty"),
    ],
)
def test_a_damaged_table_is_refused(read, text, message):
    with pytest.raises(rs.CorruptionError, match=rf"a\.csv.*{message}"):
        read(text, expect=["prompt"])


@pytest.mark.parametrize("options", [{"delimiter": ";;"}, {"encoding": "hex"}, {"encoding": "u9"}])
def test_a_wrong_option(read, options):
    with pytest.raises(rs.ConfigError, match=next(iter(options))):
        read(CLEAN, **options)


@pytest.mark.parametrize("use", [list, lambda file: file.read()])
def test_bytes_that_are_not_text_are_refused_with_their_line(tmp_path, use):
    (tmp_path / "a.txt").write_bytes(b"plain\r\n" * 5000 + b"caf\xe9\r\n")
    refused = pytest.raises(rs.CorruptionError, match="line 5001: this is not UTF-8")
    with refused, open_text(tmp_path / "a.txt") as file:
        use(file)


def test_utf16_without_a_mark_needs_its_name(read):
    with pytest.raises(rs.CorruptionError, match="utf-16-le"):
        read(CLEAN, "utf-16-le")
    assert read(CLEAN, "utf-16-le", encoding="utf-16-le") == (NAMES, ROWS)


def test_matching_columns():
    decomposed = unicodedata.normalize("NFD", "RÉPONSE")
    assert match_column("réponse", ["a", decomposed]) == decomposed
    assert match_column("reponse", NAMES) is None
    assert match_column("a", ["A", "a"]) == "a"
    for names in (["AB", "Ab"], ["ab", "ab"]):
        with pytest.raises(rs.ConfigError, match="could mean any of"):
            match_column("ab", names)


@pytest.mark.parametrize(
    ("title", "expect"),
    [("Prompt, answer pairs\n", ["prompt", "answer"]), ("# a, b\n# c, d\n", ["answer"])],
)
def test_a_title_as_wide_as_the_table(read, title, expect):
    table = read(title + "prompt,answer\na,b\n", expect=expect)
    assert table == (["prompt", "answer"], [["a", "b"]])


def test_commas_in_both_the_names_and_the_numbers(read):
    assert read("w, kg;h, cm\n1,5;2,5\n") == (["w, kg", "h, cm"], [["1,5", "2,5"]])
