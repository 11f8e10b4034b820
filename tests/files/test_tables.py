import bz2
import csv
import gzip
import io
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raysample as rs
from raysample.files import find_files, read_documents

VARIANTS = Path(__file__).parent / "variants"
EXPECTED = {
    ".csv": {
        "id": [1, 2, 3, 4],
        "text": ["Café au lait, s'il vous plaît", 'She said "no"', "two\nlines", "plain words here"],
        "score": [1.5, 1234.25, 0.25, 12.75],
        "day": ["2024-01-15", "2024-02-20", "2024-03-25", "2024-04-13"],
    },
    ".tsv": {"id": [1, 2, 3], "text": ["Café au lait, oui", 'She said "no"', "plain words"]},
    ".jsonl": {"id": [1, 2, 3], "text": ["Café au lait", "two\nlines", "plain"], "score": [1.5, 2.5, 3.25]},
    ".txt": {"text": ["Café au lait", "  second, indented"]},
}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n{text}\n \n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip in two members": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, *columns, **options):
    notes = []
    return rs.read_table(path, columns or None, report=notes.append, **options).to_pydict(), "\n".join(notes)


@pytest.mark.parametrize("path", sorted(VARIANTS.glob("[a-z]*")), ids=lambda path: path.name)
def test_a_variant_gives_the_clean_files_rows(path):
    assert read(path)[0] == EXPECTED[path.suffix]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("extension", EXPECTED)
def test_encodings_line_ends_and_compression_change_nothing(tmp_path, extension, saved_as):
    text = "Café au lait\n  second, indented\n"
    if extension != ".txt":
        text = (VARIANTS / f"clean{extension}").read_text("utf-8")
    name = f"A{extension.upper()}{'.GZ' * (saved_as == 'gzip')}"
    assert read(write(tmp_path / name, SAVED_AS[saved_as](text)))[0] == EXPECTED[extension]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", ",text\n0,a\n1,b\n", {"column 1": [0, 1], "text": ["a", "b"]}),
        ("a.csv", "Reviews\n\nText\ngood; very good\nbad\n", {"text": ["good; very good", "bad"]}),
        ("a.csv", "Exported,Monday\n\nn,kind\n1,a\n2,b\n", {"n": [1, 2], "kind": ["a", "b"]}),
        ("a.csv", "q,a\nwhy,so\n\nhow,thus\n", {"q": ["why", "how"], "a": ["so", "thus"]}),
        ("a.csv", "id;text\n1;a, b, c\n2;d, e, f\n", {"id": [1, 2], "text": ["a, b, c", "d, e, f"]}),
        (
            "a.csv",
            "zip,text,n\n01234,12,n/a\n99999,NA,3\n",
            {"zip": ["01234", "99999"], "text": ["12", "NA"], "n": [None, 3]},
        ),
        ("a.csv", "id,text\n12345678901234567890,a\n", {"id": ["12345678901234567890"], "text": ["a"]}),
        ("a.csv", "x,X\n1,2\n", {"x": [1], "X": [2]}),
        ("a.csv", "id,text\r\r\n1,a\r\r\n", {"id": [1], "text": ["a"]}),
        ("a.csv", f"id,text\n1,{'a' * 200_000}\n", {"id": [1], "text": ["a" * 200_000]}),
        ("a.tsv", 'id\ttext\n1\t"Go," she said\n', {"id": [1], "text": ['"Go," she said']}),
        ("a.tsv", 'id\ttext\n1\t"Go\n2\ton"\n', {"id": [1, 2], "text": ['"Go', 'on"']}),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n', {"id": [1], "text": ["two\nlines"]}),
        ("a.jsonl", '{"Text": "a"}\n{"text": "b\u2028c"}\n"d"\n', {"text": ["a", "b\u2028c", "d"]}),
        ("a.jsonl", '{"ids": [1, 2]}\n\ufeff{\n "ids": []\n}\n', {"ids": [[1, 2], []]}),
        ("a.txt", "a\x0cb\u2028c\n", {"text": ["a\x0cb\u2028c"]}),
        ("a.txt", "PAR1 is how Parquet begins\n", {"text": ["PAR1 is how Parquet begins"]}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_odd_but_clear_files(tmp_path, name, content, expected):
    assert read(write(tmp_path / name, content))[0] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\ncafé\n".encode("cp1252"), "line 2 is not in the encoding utf-8.*cp1252"),
        ("a.csv", "id,text\n1,a\n2,b,c\n3,d\n", "line 3 has 3 fields"),
        ("a.csv", "id,text,n\n1,a,1\n2,b,2\n3,c", "line 4 has 2 fields"),
        ("a.csv", "text\none, two\nthree, four\n", "line 2 has 2 fields"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 has a quotation mark"),
        ("a.csv", "1,a\n2,b\n", "line 1 looks like data"),
        ("a.csv", "by,me\non,Monday\n\nkind,text\na,b\n", "either line 1 or line 4"),
        ("a.csv", "id,text,text\n1,a,b\n", "more than one column is called 'text'"),
        ("a.csv", "id,text\n", "has no rows"),
        ("a.csv", b"PK\x03\x04...", "Excel workbook"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', "line 2 is not JSON"),
        ("a.jsonl", '{"n": 1}\n\n{"n": "two"}\n', "line 3: 'n' is 'two'"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n', "line 2: 'text' is"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "line 1: the key 'text' is given twice"),
        ("a.jsonl", '{"a": ' * 100_000, "line 1"),
        ("a.json", '[{"text": "a"},\n', "cut short"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 999, mtime=0)[:-20], "damaged"),
        ("a.parquet", b"PAR1 and no more", "cut short"),
        ("a.parquet", b"PAR1 not really PAR1", "damaged"),
        ("a.txt", bytes(999), "NUL"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_refusal_names_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{re.escape(name)}.*{message}"):
        read(write(tmp_path / name, content))


@pytest.mark.parametrize("extension", [".csv", ".tsv"])
@pytest.mark.parametrize("name", ["text", "review", "my review"])
@pytest.mark.parametrize(
    "texts",
    [
        ["SELECT 1 FROM t;", "SELECT a, b FROM t;", "SELECT 3 FROM t;"],
        ["Great, would buy", "Bad, broke", "Fine, I guess"],
        ["hello; world", "foo; bar", "baz; qux"],
        ["Action|Drama", "Comedy|Romance", "Drama", "Horror|Thriller"],
        ["a, b", "  indented", "\tx = 1"],
    ],
    ids=lambda texts: texts[0],
)
def test_one_column_is_not_cut_at_a_character_of_its_text(tmp_path, extension, name, texts):
    stream = io.StringIO()
    csv.writer(stream, delimiter="," if extension == ".csv" else "\t").writerows(zip([name, *texts]))
    assert read(write(tmp_path / f"a{extension}", stream.getvalue())) == ({name: texts}, "")


@pytest.mark.parametrize(
    ("content", "columns", "expected", "note"),
    [
        ("Export\nid;text\n1;a\n2;b\n", [], {"id": [1, 2], "text": ["a", "b"]}, "passed over 1"),
        ("Export\nn; kind\n1; a\n2; b\n", [], {"n": [1, 2], "kind": ["a", "b"]}, "passed over 1"),
        ("Export\nq;a\nwhy;so\n", ["a"], {"a": ["so"]}, "passed over 1"),
        ("Export;\nq;a\nwhy;so\n", [], {"q": ["why"], "a": ["so"]}, "passed over 1"),
        ("Export\n\nq;a\nwhy;so\nhow;thus\n", [], {"q": ["why", "how"], "a": ["so", "thus"]}, "line 3.*`delimiter`"),
        ("My export\nq;a\nwhy;so\n", [], {"q": ["why"], "a": ["so"]}, "line 2.*`delimiter`"),
        ("genres\nWar|Drama\nNoir|Crime\n", [], {"genres": ["War|Drama", "Noir|Crime"]}, "line 2.*`delimiter`"),
        ("Dec 25, 2026\ntext\na;b\nc;d\ne;f\n", [], {"text": ["a;b", "c;d", "e;f"]}, "passed over 1"),
        ("My export\ntext\na;\nb;\nc;\n", [], {"text": ["a;", "b;", "c;"]}, "passed over 1"),
        ("Exported Dec 25, 2026\nid,text\n1, a\n2,b\n", [], {"id": [1, 2], "text": [" a", "b"]}, "passed over 1"),
        ("Exported Dec 25, 2026\nid, text\n1, a\n", [], {"id": [1], "text": ["a"]}, "passed over 1"),
        ("Sales, by day, 2026\nBy me, today\nn,kind\n1,a\n", [], {"n": [1], "kind": ["a"]}, "passed over 2"),
        ("Exported,Monday\nid,text\n1,a\n", [], {"id": [1], "text": ["a"]}, "passed over 1"),
        ("My export\ntext\nhello\nworld\n", [], {"text": ["hello", "world"]}, "passed over 1"),
        ("My export\n\nreview\ngood\n", [], {"review": ["good"]}, "passed over 1"),
        ('My label\n""\ncat\ndog\n', [], {"my label": ["cat", "dog"]}, "line 3 was read as data"),
        ("# Made: today\n# By: me\nreview\ngood\n", [], {"review": ["good"]}, "passed over 2"),
        ("Exported Dec 25, 2026\nq,a\nwhy,so\n", [], {"q": ["why"], "a": ["so"]}, "passed over 1"),
        ("q,a|b|c\nwhy,d|e|f\n", [], {"q": ["why"], "a|b|c": ["d|e|f"]}, "evenly too.*`delimiter`"),
        ("id;price, net;n\n1;2,5;3\n", [], {"id": [1], "price, net": [2.5], "n": [3]}, "^$"),
        ("Export\ntext\nhello\n", ["text"], {"text": ["hello"]}, "passed over 1"),
        ("word\ntext\nhello\n", [], {"word": ["text", "hello"]}, "line 2 was read as data.*`header`"),
        ("word\ntext\nhello\n", ["word"], {"word": ["text", "hello"]}, "^$"),
        ("word\nhello\ntext\nworld\n", [], {"word": ["hello", "text", "world"]}, "^$"),
        ("Media type\ntext\nimage\ntext\n", [], {"media type": ["text", "image", "text"]}, "^$"),
        ("Full name,age\nBo,old\nAl,3\n", [], {"full name": ["Bo", "Al"], "age": ["old", "3"]}, "line 2 was read as"),
        ("Total count\nn/a\n3\n4\n", [], {"total count": [None, 3, 4]}, "^[^`]*$"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_title_is_told_from_a_header_and_no_guess_is_silent(tmp_path, content, columns, expected, note):
    rows, notes = read(write(tmp_path / "a.csv", content), *columns)
    assert rows == expected
    assert re.search(note, notes)


def test_a_wanted_name_among_the_rows_is_no_header(tmp_path):
    path = write(tmp_path / "a.csv", "word\nhello\ntext\nworld\n")
    with pytest.raises(ValueError, match="either line 1 or line 3"):
        read(path, "text")
    assert read_documents(path, report=len) == ["hello", "text", "world"]


def test_the_delimiter_can_be_given(tmp_path):
    path = write(tmp_path / "a.csv", "Export\nq;a\nwhy;so\n")
    assert read(path, delimiter=";")[0] == read(path, header=2)[0] == {"q": ["why"], "a": ["so"]}
    assert read(path, delimiter=",") == read(path, header=1) == ({"export": ["q;a", "why;so"]}, "")
    assert read(write(path, "a;\nb;\n"), header=["text"])[0] == {"text": ["a;", "b;"]}
    assert read(write(path, "x,a;b;c\ny,d;e;f\n"), "text", header=["n", "text"])[0] == {"text": ["a;b;c", "d;e;f"]}
    assert read(write(path, "q:a\nwhy:so\n"), delimiter=":")[0] == {"q": ["why"], "a": ["so"]}
    for delimiter in ("", "\\t", '"', "\n", 9):
        with pytest.raises(ValueError, match="delimiter must be one character"):
            read(path, delimiter=delimiter)


def test_options_settle_what_a_file_leaves_open(tmp_path):
    assert read(write(tmp_path / "a.txt", "café".encode("cp1252")), encoding="cp1252")[0] == {"text": ["café"]}
    assert read(write(tmp_path / "b.csv", "1,a\n"), header=["n", "text"])[0] == {"n": [1], "text": ["a"]}
    assert read(write(tmp_path / "c.csv", "x,y\n0,1\n5,6\n"), header=2)[0] == {"0": [5], "1": [6]}
    assert read(write(tmp_path / "d.log", '{"a": 1}'), format="jsonl")[0] == {"a": [1]}
    prose = write(tmp_path / "e.txt", "\none\n two\n \n\nthree\n")
    assert read(prose, split="paragraph")[0] == {"text": ["one\n two", "three"]}
    assert read(prose, split="file")[0] == {"text": ["one\n two\n \n\nthree"]}
    untidy = write(tmp_path / "f.jsonl", '{"inputIDs": [1], "meta": 1}\n{"inputIDs": [2], "meta": {}}')
    assert read(untidy, "InputIds")[0] == {"InputIds": [[1], [2]]}
    with pytest.raises(ValueError, match="did you mean 'inputids'"):
        read(untidy, "input_ids")


def test_all_that_is_left_out_or_odd_is_reported(tmp_path):
    path = write(
        tmp_path / "a.jsonl", '{"id": 1, "text": "a"}\n\n{"id": 2, "text": null}\n{"id": 3, "text": " "}\n{}\n'
    )
    assert read(path, "text") == ({"text": ["a"]}, f"{path}: left out 3 null or empty row(s) and 1 blank line(s)")
    rows, notes = read(path)
    assert rows["id"] == [1, 2, 3]
    assert "left out 1 null or empty row(s)" in notes
    assert "{'text': 2}" in notes
    with pytest.warns(UserWarning, match="3 null or empty"):
        rs.read_table(path, "text")
    assert "passed over 1 line(s) above the header" in read(VARIANTS / "title-rows.csv")[1]
    notes = read(write(tmp_path / "b.csv", 'id,n\n1,5\n2,"1,024"\n3,7\nTotal,1036\n'))[1]
    assert "line 3 has '1,024'" in notes
    assert "line 5 looks like a row of totals" in notes
    for number in range(25):
        write(tmp_path / "many" / f"{number}.txt", "a\n\n")
    assert read(tmp_path / "many")[1].endswith("15 more files: left out 15 blank line(s)")


def test_a_folder_is_read_in_the_order_of_its_paths_without_its_strays(tmp_path):
    root = tmp_path / "my data [1]"
    write(root / "b" / "0.JSONL.gz", gzip.compress(b'{"TEXT": "b"}'))
    write(root / "c.csv", "Text\nc\n")
    write(root / "a.jsonl", '{"text": "a"}')
    write(root / "e.jsonl", "")
    pq.write_table(pa.table({"Text": ["d", None]}), root / "d.parquet")
    for stray in ("_SUCCESS", ".a.jsonl.crc", "__MACOSX/a.jsonl", "_temporary/0/a.jsonl", "Thumbs.db", "a.jsonl~"):
        write(root / stray, b"\xff")
    write(root / "README.md", "About")
    write(root / "dataset_info.json", '{"text": "no"}')
    for path in (root, f"{root}/", root.as_uri(), f"file://{tmp_path}/my data*"):
        rows, notes = read(path)
        assert rows == {"text": ["a", "b", "c", "d"]}
        assert re.search(r"passed over 2 of 7 files.*README.md', '.*dataset_info.json", notes)
        files = find_files(path, report=len)
        assert [text for file in files for text in read_documents(file, report=len)] == ["a", "b", "c", "d"]
    assert read(root / "**" / "*.jsonl*")[0] == {"text": ["a", "b"]}
    assert read(root / "[ac].*")[0] == {"text": ["a", "c"]}
    assert read(root, format="csv")[0] == {"text": ["c"]}
    write(root / "notes.txt", "to do")
    with pytest.raises(ValueError, match=r"both tables.*'notes\.txt'"):
        read(root)
    with pytest.raises(ValueError, match="holds no text"):
        read(root / "*.tsv")
    with pytest.raises(ValueError, match=r"did you mean 'c\.csv'"):
        read(root / "c.cvs")


def test_files_must_fit_each_other(tmp_path):
    write(tmp_path / "a.csv", "code,n\n1,1\n")
    write(tmp_path / "b.csv", "n,code\n2.5,x\n")
    assert read(tmp_path)[0] == {"code": ["1", "x"], "n": [1, 2.5]}
    write(tmp_path / "c.jsonl", '{"n": "many"}')
    with pytest.raises(ValueError, match=r"c\.jsonl does not fit"):
        read(tmp_path)


def test_sizes_past_the_limits_are_refused(tmp_path):
    with pytest.raises(ValueError, match="decompression bomb"):
        read(write(tmp_path / "bomb.txt.gz", gzip.compress(b"a" * 2**24) * 4096))
    with pytest.raises(ValueError, match="past the limit"):
        read(write(tmp_path / "lines.csv", "\n" * 2**21), max_bytes=2**22)
    with pytest.raises(ValueError, match="20,001 columns"):
        read(write(tmp_path / "wide.csv", "text" + "," * 20_000 + "\na\n"))
    write(tmp_path / "two" / "a.txt", "a" * 600)
    write(tmp_path / "two" / "b.txt.gz", gzip.compress(b"b" * 600))
    with pytest.raises(ValueError, match=r"b\.txt\.gz takes the data past the limit of 1,000 bytes"):
        read(tmp_path / "two", max_bytes=1000)
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 100_000), ["a" * 2**16])
    pq.write_table(pa.table({"text": repeated}), tmp_path / "bomb.parquet", store_schema=False)
    with pytest.raises(ValueError, match="past the limit"):
        read(tmp_path / "bomb.parquet", max_bytes=2**24)


def test_the_column_of_documents_is_guessed_only_where_there_is_no_doubt(tmp_path):
    def documents(name, content, column=None):
        return read_documents(write(tmp_path / name, content), column, report=len)

    assert documents("a.csv", "url,Text,content\nu,a,x\n") == ["a"]
    assert documents("a.csv", "id,review\n1,a\n") == ["a"]
    assert documents("a.jsonl", '{"url": "u", "body": "a"}') == ["a"]
    assert documents("a.py", "a\n\nb\n", "body") == ["a\n\nb"]
    assert documents("a.csv", "q,a\nwhy,so\n", "A") == ["so"]
    with pytest.raises(ValueError, match=r"no telling which of its columns \['q', 'a'\]"):
        documents("a.csv", "q,a\nwhy,so\n")
    with pytest.raises(ValueError, match="holds int64, not text"):
        documents("a.jsonl", '{"text": 1}')


def test_a_message_holds_no_control_character_and_no_password(tmp_path):
    with pytest.raises(ValueError, match="line 1") as refusal:
        read(write(tmp_path / "\x1b[2J.jsonl", "\x1b]0;title\x07"))
    assert str(refusal.value).isprintable()
    with pytest.raises(ValueError, match="cannot open") as refusal:
        read("nothing://me:secret@place/a.txt")
    assert "secret" not in str(refusal.value)


@given(
    st.lists(st.text('ab1 ,;|"\n\té', min_size=1, max_size=12).filter(str.strip), min_size=1, max_size=8),
    st.sampled_from(",;|"),
)
def test_what_a_writer_wrote_is_read_back(tmp_path_factory, texts, delimiter):
    folder, stream = tmp_path_factory.mktemp("written"), io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    lines = "".join(json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(texts))
    for name, content in (("a.csv", stream.getvalue()), ("a.jsonl", lines)):
        assert read(write(folder / name, content))[0] == {"id": list(range(len(texts))), "text": texts}


@pytest.mark.parametrize("shape", ["%s", "[%s]", '{"k": [[%s], null]}'])
def test_true_is_not_a_number(tmp_path, shape):
    content = "".join(f'{{"n": {shape % cell}}}\n' for cell in ("1.5", "null", "true", "2"))
    with pytest.raises(ValueError, match="line 3: 'n' is"):
        read(write(tmp_path / "a.jsonl", content))


def test_a_whole_number_is_never_rounded(tmp_path):
    rows, notes = read(write(tmp_path / "a.csv", f"n,text\n0.5,a\n{2**53 + 1},b\n"))
    assert rows["n"] == ["0.5", str(2**53 + 1)]
    assert "line 3" in notes
    write(tmp_path / "two" / "a.csv", "n,text\n0.5,a\n")
    write(tmp_path / "two" / "b.csv", f"n,text\n{2**53 + 1},b\n")
    with pytest.raises(ValueError, match=r"b\.csv does not fit"):
        read(tmp_path / "two")


def test_what_joining_and_unpacking_leave_behind_is_reported(tmp_path):
    assert "repeat the header, from line 3" in read(write(tmp_path / "a.csv", "q,a\nwhy,so\nq,a\nhow,thus\n"))[1]
    write(tmp_path / "a.csv.GZ", gzip.compress(b"q,a\nwhy,so\n"))
    assert "['a.csv.GZ'] as well as" in read(tmp_path)[1]


def test_an_empty_category_is_an_empty_row(tmp_path):
    pq.write_table(pa.table({"text": pa.array(["a", "", None]).dictionary_encode()}), tmp_path / "a.parquet")
    rows, notes = read(tmp_path)
    assert rows == {"text": ["a"]}
    assert "2 null or empty" in notes


def test_an_encoding_is_a_name(tmp_path):
    with pytest.raises(ValueError, match="not 1252"):
        read(write(tmp_path / "a.txt", "a"), encoding=1252)
