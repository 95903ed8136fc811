import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tunespace.toolchain.object_cache import cached_bytes


def test_writers_at_once_make_an_entry_once_and_a_cut_one_is_made_again(tmp_path):
    made, path = [], tmp_path / "new" / "entry"

    def make():
        made.append(time.sleep(0.2))
        return b"object" * 100

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: cached_bytes(path, make), range(4))) == {b"object" * 100}
    assert len(made) == 1
    path.write_bytes(path.read_bytes()[:-7])
    assert cached_bytes(path, make) == cached_bytes(path, make) == b"object" * 100
    assert len(made) == 2


def test_a_folder_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot keep compiled kernels"):
        assert cached_bytes(tmp_path / "file" / "entry", lambda: b"object") == b"object"


def test_another_users_entry_is_not_trusted(tmp_path, monkeypatch):
    for user in ("stranger", "me"):
        monkeypatch.setenv("TUNESPACE_CACHE", str(tmp_path / user))
        assert cached_bytes(tmp_path / "shared" / "entry", user.encode) == user.encode()
