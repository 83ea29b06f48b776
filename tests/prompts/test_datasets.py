"""Arrow files, saved data sets, patterns and the Hub as input, and `--id-column`."""

import pyarrow
import pytest

from onnxmill.config.job import JobSettings
from onnxmill.errors import BadInputError
from onnxmill.prompts.files import list_input
from onnxmill.prompts.rows import read_rows
from tests.support.prompt_files import (
    arrow,
    asked,
    labelled,
    parquet,
    rows_when_saved,
    saved_dataset_dict,
    texts,
    write_files,
)

TRAIN, TEST = labelled(["a", "b"], [1, 0]), labelled(["c"], [-1])
HUB = "hf://datasets/team/tickets"
CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: english/a-*}
  - {split: holdout, path: [english/b-*]}
- config_name: de
  data_dir: german
---
# Tickets
"""


def read(uri, split=None, limit=None):
    return list(read_rows(list_input(str(uri), split), JobSettings(), limit))


def names(uri, split=None):
    return [file.name for file in list_input(str(uri), split)]


def test_arrow_streams_and_files_are_read_with_the_names_of_their_labels(tmp_path):
    packed = {"options": pyarrow.ipc.IpcWriteOptions(compression="zstd")}
    for content in (arrow(TRAIN), arrow(TRAIN, pyarrow.ipc.new_file, **packed), parquet(TRAIN)):
        rows = rows_when_saved(tmp_path, "a.arrow", content)
        assert [row.columns["label"] for row in rows] == ["bug", "billing"]
    with pytest.raises(BadInputError, match="damaged Arrow"):
        rows_when_saved(tmp_path, "a.arrow", arrow(TRAIN)[:-20])


def test_a_saved_data_set_gives_only_the_shards_of_one_split(any_uri):
    stale = dict.fromkeys(["train/cache-1f.arrow", "train/data-00001-of-00002.arrow"], arrow(TEST))
    write_files(any_uri, saved_dataset_dict(train=TRAIN, test=TEST) | stale)
    assert asked(read(any_uri, "train")) == asked(read(f"{any_uri}/train")) == ["a", "b"]
    assert [row.columns for row in read(any_uri, "test")] == [{"prompt": "c", "label": None}]
    with pytest.raises(
        BadInputError, match=r"the splits 'train', 'test'\. Choose one with --split"
    ):
        read(any_uri)
    with pytest.raises(BadInputError, match=r"no split 'dev'.*'train', 'test'"):
        read(any_uri, "dev")


def test_the_librarys_metadata_and_caches_are_no_rows_without_a_state(tmp_path):
    files = ["csv-train.arrow", "cache-60d2bb7032b60298.arrow", "dataset_info.json"]
    write_files(tmp_path, dict.fromkeys(files, b""))
    assert names(tmp_path) == names(tmp_path / "*.arrow") == files[:1]


def test_a_saved_data_set_with_a_file_missing_is_refused(tmp_path):
    write_files(tmp_path, saved_dataset_dict(train=TRAIN))
    assert len(read(tmp_path)) == 2
    (tmp_path / "train/data-00000-of-00001.arrow").unlink()
    with pytest.raises(BadInputError, match=r"lacks train/data-00000-of-00001\.arrow"):
        read(tmp_path)


def test_a_split_is_never_ignored(tmp_path):
    write_files(tmp_path, dict.fromkeys(["train.csv", "dev.csv", "latest/all.csv"], b"prompt\na"))
    assert names(tmp_path, "dev") == names(tmp_path, "validation") == ["dev.csv"]
    for uri in (tmp_path / "train.csv", tmp_path / "latest"):
        with pytest.raises(BadInputError, match=r"no splits.*eave out --split"):
            names(uri, "test")


def test_patterns(any_uri):
    keys = ["a.csv", "b.txt", ".c.csv", "may/d.csv", "may/old/e.csv", "x [2]/f [1].csv"]
    write_files(any_uri, dict.fromkeys(keys, b"prompt\na"))
    assert names(f"{any_uri}/*.csv") == ["a.csv"]
    assert names(f"{any_uri}/[ab].???") == ["a.csv", "b.txt"]
    assert names(f"{any_uri}/**/*.csv") == [keys[0], *keys[3:]]
    assert names(f"{any_uri}/m*") == keys[3:5]
    for literal in ("x [2]", "x [2]/f [1].csv", "x [2]/*.csv"):
        assert names(f"{any_uri}/{literal}") == ["f [1].csv"]
    with pytest.raises(BadInputError, match=r"no prompt file at .*\*\.tsv"):
        names(f"{any_uri}/*.tsv")


@pytest.mark.compat
def test_the_hub_gives_one_split_and_downloads_no_more_than_is_read(mock_hub):
    shards = {f"data/train-0000{n}-of-00002.parquet": parquet(TRAIN) for n in (0, 1)}
    files = shards | {"data/test-00000-of-00001.parquet": parquet(TEST), "LICENSE.txt": b"MIT"}
    first = mock_hub.push("datasets/team/tickets", files)
    assert [row.columns["label"] for row in read(HUB, "train", limit=2)] == ["bug", "billing"]
    assert mock_hub.downloads == [min(shards)]
    with pytest.raises(BadInputError, match="the splits 'test', 'train'"):
        read(HUB)

    mock_hub.push("datasets/team/tickets", {"all.csv": b"prompt\nnew", "notes.txt": b"Hello"})
    assert asked(read(HUB)) == asked(read(f"{HUB}/all.csv")) == ["new"]
    assert asked(read(f"{HUB}@{first}/data/", "test")) == ["c"]
    assert names(f"{HUB}@{first}/data/train-*") == list(shards)
    mock_hub.status = 503
    assert asked(read(HUB)) == ["new"]


def test_the_hubs_subsets_are_chosen_by_name_or_folder(mock_hub):
    keys = ["english/a-0.csv", "english/b-0.csv", "german/test.csv"]
    mock_hub.push("datasets/team/tickets", dict.fromkeys(keys, b"") | {"README.md": CARD})
    with pytest.raises(BadInputError, match=f"subsets 'en', 'de'. Choose one, as in {HUB}/en"):
        names(HUB, "train")
    assert names(f"{HUB}/en", "holdout") == names(f"{HUB}/english", "holdout") == keys[1:2]
    assert names(f"{HUB}/de") == keys[2:]

    copies = dict.fromkeys(["en/train/0000.parquet", "de/train/0000.parquet"], b"")
    copies["en/train_sft/0000.parquet"] = b""
    commit = mock_hub.push("datasets/team/tickets", copies, branch="refs/convert/parquet")
    assert names(f"{HUB}@{commit}/en", "train") == ["en/train/0000.parquet"]
    assert names(f"{HUB}@refs/convert/parquet/de") == ["de/train/0000.parquet"]
    with pytest.raises(BadInputError, match="subsets 'de', 'en'"):
        names(f"{HUB}@~parquet", "train")

    mock_hub.push("datasets/team/tickets", saved_dataset_dict(train=TRAIN, test=TEST))
    assert asked(read(HUB, "test")) == asked(read(f"{HUB}/test")) == ["c"]


def test_what_the_hub_cannot_give_is_explained(mock_hub):
    mock_hub.push("datasets/team/tickets", {"load.py": b""})
    mock_hub.push("datasets/team/secret", {"a.csv": b"prompt\na"})
    mock_hub.gated.add("datasets/team/secret")
    for uri, cause in {
        "hf://team/tickets": "hf://datasets/OWNER/NAME",
        "hf://datasets/team/other": "no data set team/other.*HF_TOKEN",
        "hf://datasets/team/secret": "gated.*huggingface.co/datasets/team/secret",
        f"{HUB}@v9": "no revision 'v9'",
        f"{HUB}/nowhere": "nothing at.*'load.py'",
        HUB: "only 'load.py'.*@refs/convert/parquet",
    }.items():
        with pytest.raises(BadInputError, match=cause):
            read(uri)


def test_an_id_column_takes_the_place_of_id(tmp_path):
    table = "id,Ticket No,prompt\n1,007,a\n1,,b\n1,007,c\n"
    rows = rows_when_saved(tmp_path, "a.csv", table, id_column="ticket_no")
    assert texts(rows) == [("007", "a"), ("a.csv#2", "b"), ("007", "duplicate_custom_id")]
    with pytest.raises(BadInputError, match=r"no column 'key', but 'id', 'Ticket No'.*--id-column"):
        rows_when_saved(tmp_path, "a.csv", table, id_column="key")
    lines = '{"key": 0, "prompt": "a"}\n{"prompt": "b"}'
    rows = rows_when_saved(tmp_path, "a.jsonl", lines, id_column="key")
    assert texts(rows) == [("0", "a"), ("a.jsonl#2", "missing_column")]
