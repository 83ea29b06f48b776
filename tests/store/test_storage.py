"""What a folder and a bucket must both do."""

import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxmill.errors import BadInputError
from onnxmill.store import MissingObjectError, open_storage, split_uri
from onnxmill.store.s3 import PART_BYTES


@pytest.fixture
def storage(any_uri):
    return open_storage(any_uri)


def keys(entries):
    return [entry.key for entry in entries]


@pytest.mark.parametrize("key", ["a.json", "deep/er/a b+c%20é 語?#.txt"])
@pytest.mark.parametrize("data", [b"", b"\0\xffbytes"])
def test_what_is_written_is_read_listed_and_deleted(storage, key, data):
    storage.write(key, data)
    assert storage.read(key) == data
    [entry] = storage.list()
    assert (entry.key, entry.size, entry.stamp) == (key, len(data), storage.stat(key).stamp)
    storage.delete(key)
    storage.delete(key)
    assert storage.stat(key) is None
    assert keys(storage.list()) == []


def test_the_stamp_changes_with_content_of_the_same_size(storage):
    storage.write("a", b"one")
    before = storage.stat("a").stamp
    storage.write("a", b"two")
    assert storage.stat("a").stamp != before


def test_a_missing_object_is_named(storage, tmp_path):
    storage.write("folder/a", b"a")
    assert storage.stat("folder") is None
    for attempt in (storage.read, storage.open, lambda key: storage.download(key, tmp_path / "x")):
        with pytest.raises(MissingObjectError, match="absent"):
            attempt("absent")
    assert not (tmp_path / "x").exists()


def test_listings_are_sorted_and_keep_to_their_folder(storage):
    written = ["a.txt", "a/x", "a/y/z", "ab/x", "b"]
    for key in reversed(written):
        storage.write(key, b".")
    assert keys(storage.list()) == written
    assert keys(storage.list("a")) == keys(storage.list("a/")) == ["a/x", "a/y/z"]
    assert keys(storage.list(recursive=False)) == ["a.txt", "b"]
    assert keys(storage.child("a").list()) == ["x", "y/z"]
    assert list(storage.folders()) == ["a", "ab"]
    assert list(storage.folders("a")) == ["y"]
    assert keys(storage.list("absent")) == []


def test_a_listing_goes_past_a_thousand_keys(storage):
    written = [f"{number:04}" for number in range(1003)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: storage.write(key, b""), written))
    assert keys(storage.list()) == written


def test_one_of_many_creators_wins(storage):
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda number: storage.create("lock", bytes([number])), range(6)))
    assert sum(won) == 1
    assert storage.read("lock") == bytes([won.index(True)])
    assert not storage.create("lock", storage.read("lock"))


def test_streams_seek(storage):
    storage.write("lines", b"one\ntwo\nthree\n")
    with storage.open("lines", start=4) as stream:
        assert stream.tell() == 4
        assert list(stream) == [b"two\n", b"three\n"]
        stream.seek(-6, io.SEEK_END)
        assert stream.read(5) == b"three"
        stream.seek(0)
        assert stream.read() == b"one\ntwo\nthree\n"
    with storage.open("lines", start=14) as stream:
        assert stream.read() == b""


def test_a_large_file_goes_up_and_comes_down(storage, tmp_path):
    data = random.Random(0).randbytes(PART_BYTES + 1000)
    (tmp_path / "up").write_bytes(data)
    sent, received = [], []
    storage.upload("large", tmp_path / "up", sent.append)
    storage.download("large", tmp_path / "new" / "down", received.append)
    assert (tmp_path / "new" / "down").read_bytes() == data
    assert sent[-1] == received[-1] == len(data)
    assert list(storage.unfinished_uploads()) == []


@pytest.mark.parametrize("key", ["../out", "/absolute", "a/../../out", "a//b", ".", "a\0b"])
def test_no_key_leaves_the_root(storage, key):
    inner = storage.child("inner")
    for attempt in (inner.read, inner.stat, inner.delete, inner.child, inner.uri):
        with pytest.raises(BadInputError, match="relative path"):
            attempt(key)
    with pytest.raises(BadInputError, match="relative path"):
        inner.write(key, b".")
    with pytest.raises(BadInputError, match="relative path"):
        list(inner.list(key))
    assert keys(storage.list()) == []


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["..", ".", "/", "a", "~", "\\", " "]), max_size=6).map("".join))
def test_an_accepted_key_lies_under_the_root(key):
    root = Path("/no/such/root")
    try:
        uri = open_storage(root).uri(key)
    except BadInputError:
        return
    assert Path(uri).resolve().is_relative_to(root)


def test_a_storage_survives_pickling(storage):
    storage.write("a", b"a")
    assert pickle.loads(pickle.dumps(storage)).read("a") == b"a"


@pytest.mark.parametrize(
    ("uri", "parent", "key"),
    [
        ("s3://bucket/a/b.csv", "s3://bucket/a", "b.csv"),
        ("s3://bucket/a/", "s3://bucket", "a"),
        ("s3://bucket", "s3://bucket", ""),
        ("/data/x/../b.csv", "/data", "b.csv"),
    ],
)
def test_split_uri(uri, parent, key):
    storage, name = split_uri(uri)
    assert (storage.uri(), name) == (parent, key)


@pytest.mark.parametrize("uri", ["gs://bucket/a", "s3://", "s3://bucket/../a", ""])
def test_unusable_addresses_are_refused(uri):
    with pytest.raises(BadInputError):
        open_storage(uri)
