"""Blobs that are written over the files of deleted ones."""

import os

import numpy as np
import pytest

from fedkeel.errors import Refusal
from fedkeel.tensors.blobs import Blobs
from fedkeel.tensors.bundles import Layout, digest_of
from fl_server.storage.spool import Spool


def arrays(size):
    return {"w": np.arange(size, dtype=np.float32)}


def stored(blobs, size, reusable=True):
    blobs.publish([staged := blobs.stage(arrays(size), reusable)])
    return blobs.folder / staged.digest


@pytest.mark.parametrize("size", [10, 2000])
def test_a_spare_takes_a_shorter_or_a_longer_bundle(size, tmp_path):
    blobs = Blobs(tmp_path)
    inode = stored(blobs, 1000).stat().st_ino
    blobs.keep_only([])
    path = stored(blobs, size)
    assert [path.stat().st_ino for path in tmp_path.iterdir()] == [inode]
    assert Blobs(tmp_path).open(path.name)["w"].tolist() == [*range(size)]


def test_no_file_that_another_may_read_is_written_over(tmp_path):
    blobs = Blobs(tmp_path / "blobs")
    os.link(stored(blobs, 1), tmp_path / "somebodys-copy")
    stored(blobs, 2, reusable=False)
    stored(blobs, 3)
    stored(blobs, 3, reusable=False)
    blobs.keep_only([])
    assert not any(blobs.folder.iterdir())


@pytest.mark.parametrize("spoiled", [False, True])
def test_an_upload_over_a_longer_spare_resumes_in_a_new_process(spoiled, tmp_path):
    blobs, wanted = Blobs(tmp_path / "blobs"), arrays(100)
    stored(blobs, 1000)
    blobs.keep_only([])
    upload, data = (7, digest_of(wanted), Layout.of(wanted), True), wanted["w"].tobytes()
    Spool(tmp_path / "spool", blobs).begin(*upload).append(bytes(120) if spoiled else data[:120])
    file = Spool(tmp_path / "spool", Blobs(blobs.folder)).begin(*upload)
    assert file.received == 120
    file.append(data[120:])
    if spoiled:
        with pytest.raises(Refusal, match="do not match"):
            file.finish()
    else:
        assert file.finish()["w"].tolist() == wanted["w"].tolist()
