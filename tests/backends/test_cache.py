from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tritonexec.backends import cache

FIXTURE = Path(__file__).parents[1] / "fixtures" / "cache_entry_v1.bin"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_CACHE_DIR", str(tmp_path))


def test_the_format_is_stable(tmp_path):
    cache.put("notes", "key", b"payload")
    (path,) = tmp_path.glob("notes/*")
    assert path.read_bytes() == FIXTURE.read_bytes()
    assert cache.get("notes", "key") == b"payload"
    assert cache.get("notes", "other") is None and cache.get("other", "key") is None


def test_any_damage_reads_as_a_miss(tmp_path):
    cache.put("notes", "key", b"payload")
    (path,) = tmp_path.glob("notes/*")
    entry = path.read_bytes()
    for position in range(len(entry)):
        flipped = entry[:position] + bytes([entry[position] ^ 1]) + entry[position + 1 :]
        for damaged in (flipped, entry[:position]):
            path.write_bytes(damaged)
            assert cache.get("notes", "key") is None


def test_an_entry_under_the_wrong_name_reads_as_a_miss(tmp_path):
    cache.put("notes", "a", b"1")
    cache.put("notes", "b", b"2")
    first, second = tmp_path.glob("notes/*")
    first.write_bytes(second.read_bytes())
    assert (cache.get("notes", "a"), cache.get("notes", "b")) in [(b"1", None), (None, b"2")]


def test_readers_never_see_half_a_write(tmp_path):
    payloads = [bytes([value]) * 100_000 for value in range(4)]

    def work(turn):
        cache.put("notes", "key", payloads[turn % 4])
        return cache.get("notes", "key") in payloads

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100)))
    assert len(list(tmp_path.glob("notes/*"))) == 1


def test_an_interrupted_write_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.put("notes", "key", b"payload")
    assert not list(tmp_path.glob("notes/*"))


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.delenv("TRITONEXEC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert cache.cache_folder() == Path("/caches/tritonexec")
