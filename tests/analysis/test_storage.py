"""Saving, loading and joining."""

import json
import os
import zipfile
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from records_for_tests import full_record, normal_result

from pbcm_jax.analysis import DamagedFile, Result, load
from pbcm_jax.analysis.records import storage
from pbcm_jax.analysis.records.shards import join, select
from pbcm_jax.analysis.records.storage import read, write


def assert_same(ours, theirs):
    if is_dataclass(ours):
        for field in fields(ours):
            assert_same(getattr(ours, field.name), getattr(theirs, field.name))
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list | tuple):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def test_a_round_trip_keeps_everything_whatever_the_names(tmp_path):
    record = full_record(names=("../a/b", 'héader\n"$', "gof"))
    record = replace(
        record, design={"x/y": [np.arange(3), (np.array(1.5), None)], 2: np.eye(2) > 0}
    )
    Result(record).save(tmp_path / "no suffix")
    assert os.listdir(tmp_path) == ["no suffix"]
    assert_same(record, load(tmp_path / "no suffix").record)
    with np.load(tmp_path / "no suffix", allow_pickle=False) as file:
        assert all(name.replace("_", "").isalnum() for name in file)
        np.testing.assert_array_equal(file["gof"], record.gof)


def test_a_version_1_file_still_opens():
    result = load(Path(__file__).with_name("version_1.npz"))
    assert result.names == ("power", "exponential")
    np.testing.assert_array_equal(result.gof, np.arange(16).reshape(2, 4, 2) / 4)
    np.testing.assert_array_equal(result.record.design["t"], [1, 3, 6, 9, 12, 18])
    assert result.observed["exponential"].gof == 17
    assert result.observed["exponential"].ok
    assert result.fitted["power"]["exponential"]["w"].shape == (4, 2)
    assert "Fit audit" in str(result)


def test_a_version_2_file_still_opens():
    result = load(Path(__file__).with_name("version_2.npz"))
    assert result.gof.sum() == pytest.approx(1854.5314632487507, rel=1e-14)
    assert result.record.observation.deviance["power"] == 26.117946560539846
    assert result.fitted["power"]["exponential"]["b"].shape == (20,)
    assert "Fit audit" in str(result)


def test_a_version_3_group_still_opens_and_says_what_it_lacks():
    group = load(Path(__file__).with_name("version_3.npz"))
    assert list(group) == ["first", 2]
    assert group[2].record.double_gof.sum() == pytest.approx(552.5717381234234, rel=1e-14)
    assert group.total.verdict().p_values == {"fair": 0.16, "unfair": 0.64}
    assert "saved without the bounds" in " ".join(str(group).split())


def test_a_failed_write_destroys_nothing_and_leaves_nothing(tmp_path, monkeypatch):
    path = tmp_path / "result.npz"
    write(full_record(), path)
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write(full_record(seed=1), path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_damage_never_gives_a_wrong_result(tmp_path):
    path, record = tmp_path / "result.npz", normal_result(0, 20, observed=1).record
    write(record, path)
    good = path.read_bytes()
    for size in range(0, len(good), 97):
        path.write_bytes(good[:size])
        with pytest.raises(DamagedFile, match="result.npz is damaged"):
            read(path)
    refused = 0
    for at in range(0, len(good), 11):
        path.write_bytes(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        try:
            assert_same(record, read(path))  # Some bytes, such as dates, do not matter.
        except DamagedFile:
            refused += 1
    assert refused > len(good) / 11 / 2


def test_foreign_newer_and_missing_files(tmp_path, monkeypatch):
    np.savez(tmp_path / "other.npz", x=[1])
    with pytest.raises(DamagedFile, match="not a result saved by pbcm_jax"):
        load(tmp_path / "other.npz")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 5)
        write(full_record(), tmp_path / "new.npz")
    with pytest.raises(ValueError, match="version 5.*Upgrade") as caught:
        load(tmp_path / "new.npz")
    assert not isinstance(caught.value, DamagedFile)  # A checkpoint must not discard it.
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.npz")
    with pytest.raises(FileNotFoundError, match="Create it first"):
        write(full_record(), tmp_path / "absent" / "result.npz")
    with pytest.raises(ValueError, match=r"load\(\*paths\)"):
        load([tmp_path / "new.npz"])


def test_the_header_is_plain_json(tmp_path):
    write(full_record(), tmp_path / "r.npz")
    with zipfile.ZipFile(tmp_path / "r.npz") as archive, archive.open("header.npy") as member:
        header = json.loads(np.load(member).tobytes())
    assert (header["format"], header["version"], header["names"]) == ("pbcm_jax", 4, ["A", "B"])


def test_interleaved_shards_join_in_any_order(tmp_path):
    record = full_record()
    for start in range(3):
        write(select(record, record.replicates % 3 == start), tmp_path / str(start))
    assert_same(record, load(tmp_path / "2", tmp_path / "0", tmp_path / "1").record)
    assert "with gaps" in str(load(tmp_path / "2", tmp_path / "0"))


def test_joined_shards_report_the_least_effort_of_any():
    early, late = (select(full_record(), part) for part in (slice(30), slice(30, None)))
    early.settings["starts"]["A"] = 16
    assert Result(join([early, late])).audit.starts == {"A": 4, "B": 4}


def test_overlaps_and_mixed_runs_are_refused():
    record = full_record()
    early, late = select(record, range(30)), select(record, slice(30, None))
    with pytest.raises(ValueError, match="overlap: 30 replicates, from number 30"):
        join([record, late])
    identity = {"models": "m", "design": "other", "key": "other"}
    with pytest.raises(ValueError, match="differ in design, key"):
        join([early, replace(late, settings={"identity": identity})])
    with pytest.raises(ValueError, match="from_gof"):
        join([normal_result(0, 5).record] * 2)


def test_a_checkpoint_opens_without_its_damaged_part(tmp_path):
    with pytest.raises(ValueError, match="no readable part"):
        load(tmp_path)
    record = full_record()
    write(select(record, range(20)), tmp_path / "part-0.npz")
    write(select(record, range(40, 60)), tmp_path / "part-2.npz")
    (tmp_path / "part-1.npz").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="part-1.npz is damaged"):
        result = load(tmp_path)
    np.testing.assert_array_equal(result.gof, record.gof[:, np.r_[:20, 40:60]])
