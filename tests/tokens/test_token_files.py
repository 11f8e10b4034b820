"""Token files as a source of documents."""

import pickle
import shutil
import socket

import numpy as np
import pytest

import raysample as rs
from raysample.protocols import check
from tests.tokens.corpora import EOS, LAYOUTS, corpus, flat, read_all, stored, write_megatron

DOCUMENTS = corpus()


@pytest.fixture(scope="module", params=LAYOUTS)
def source(request, tmp_path_factory):
    return stored(request.param, tmp_path_factory.mktemp("tokens"), DOCUMENTS)


def test_a_row_is_a_document(source):
    assert read_all(source) == DOCUMENTS
    assert {key: type(value) for key, value in source[7].items()} == {"input_ids": np.ndarray}


def test_it_keeps_the_contract_of_a_source(source):
    check(source, steps=3)


def test_a_pickle_reads_the_same(source):
    assert read_all(pickle.loads(pickle.dumps(source))) == DOCUMENTS


def test_its_column_has_the_tokens(source):
    assert [each.tolist() for each in source.column("input_ids")] == DOCUMENTS


def test_packed_takes_its_lengths_from_the_index(source):
    loader = rs.Loader(rs.Plan(source, batch=rs.Packed(2, 64, "input_ids")))
    tokens = [token for batch in loader for token in batch["input_ids"][batch["document_ids"] >= 0].tolist()]
    assert sorted(tokens) == sorted(flat(DOCUMENTS))


@pytest.mark.parametrize("name", ["a.idx", "a.bin", "*.idx", "*.bin", "*", ""])
def test_either_file_names_a_megatron_pair(name, tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    assert read_all(rs.TokenFiles(tmp_path / name)) == DOCUMENTS


def test_a_megatron_document_is_all_its_sequences(tmp_path):
    write_megatron(tmp_path / "a", [[2], [3, 4], [5], [], [6, 7]], bounds=[0, 2, 2, 5])
    assert read_all(rs.TokenFiles(tmp_path)) == [[2, 3, 4], [], [5, 6, 7]]


def test_the_modes_of_a_multimodal_index_are_passed_over(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    with open(tmp_path / "a.idx", "ab") as file:
        file.write(bytes(len(DOCUMENTS)))
    assert read_all(rs.TokenFiles(tmp_path)) == DOCUMENTS


def test_without_eos_a_file_is_one_document(tmp_path):
    flat([[2, EOS, 3]]).tofile(tmp_path / "a.bin")
    flat([[4]]).tofile(tmp_path / "b.bin")
    assert read_all(rs.TokenFiles(tmp_path, "uint16")) == [[2, EOS, 3], [4]]


def test_the_tokens_after_the_last_eos_are_a_document(tmp_path):
    flat([[EOS, 2, EOS, EOS, 3]]).tofile(tmp_path / "a.bin")
    assert read_all(rs.TokenFiles(tmp_path, "uint16", eos=EOS)) == [[EOS], [2, EOS], [EOS], [3]]


def test_the_rows_of_a_real_npy_are_documents(tmp_path):
    np.save(tmp_path / "a.npy", rows := np.arange(12).reshape(4, 3))
    assert read_all(rs.TokenFiles(tmp_path)) == rows.tolist()


def test_a_copy_elsewhere_has_the_same_fingerprint(tmp_path):
    source = stored("megatron", tmp_path / "a", DOCUMENTS)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert rs.TokenFiles(tmp_path / "b").open_reader().fingerprint() == source.open_reader().fingerprint()


@pytest.mark.parametrize(
    "view", [lambda source: source, lambda source: source.chunks(8), lambda source: source.packs(8)]
)
def test_a_node_gets_the_index_as_it_opens_a_reader_since_a_fork_cannot_ask_ray(tmp_path, monkeypatch, view):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "head"))
    np.arange(100, dtype="uint16").tofile(tmp_path / "tokens.bin")
    sent = pickle.dumps(view(rs.TokenFiles(tmp_path / "tokens.bin", "uint16", eos=50)))
    shutil.rmtree(tmp_path / "head")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "worker"))
    pickle.loads(sent).open_reader()
    assert len(list(tmp_path.glob("worker/**/eos-*.index"))) == 1


@pytest.mark.parametrize("kind", LAYOUTS)
def test_another_node_may_have_copies_but_no_other_tokens_at_the_same_paths(tmp_path, monkeypatch, kind):
    sent = pickle.dumps(stored(kind, tmp_path, DOCUMENTS).chunks(8))
    expected = pickle.loads(sent)[0]["input_ids"].tolist()
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    path = next(path for path in sorted(tmp_path.rglob("*")) if path.suffix in (".bin", ".npy"))
    path.write_bytes(content := path.read_bytes())
    assert pickle.loads(sent)[0]["input_ids"].tolist() == expected
    path.write_bytes(content[:-8] + bytes(8))
    with pytest.raises(ValueError, match="this node has another file there"):
        pickle.loads(sent).open_reader()
