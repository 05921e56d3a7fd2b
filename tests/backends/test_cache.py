import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tritonexec as tx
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


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("notes/*"))


def test_the_least_recently_used_entries_go(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_CACHE_SIZE", "10K")
    for number in range(30):
        cache.put("notes", str(number), bytes(984))  # An entry of 1 KiB.
        assert cache.get("notes", "0") and stored_bytes(tmp_path) <= 10 << 10
    kept = [number for number in range(30) if cache.get("notes", str(number))]
    assert 8 <= len(kept) <= 10 and kept == [0, *range(31 - len(kept), 30)]


def test_the_entries_are_seldom_scanned(monkeypatch):
    monkeypatch.setenv("TRITONEXEC_CACHE_SIZE", "100 KiB")
    scans, scan = [], cache._entries
    monkeypatch.setattr(cache, "_entries", lambda: scans.append(1) or scan())
    for number in range(200):
        cache.put("notes", str(number), bytes(984))
    assert 2 <= len(scans) <= 6


def test_only_the_caches_own_entries_are_removed(tmp_path, monkeypatch):
    cache.put("notes", "old", bytes(3000))
    (tmp_path / "tritonexec.total").unlink()  # An earlier release kept none.
    others = [tmp_path / "model.tx", tmp_path / "notes" / "todo.txt", tmp_path / "notes" / ("a" * 64)]
    for path in others:
        path.write_bytes(bytes(9000))
        os.utime(path, (0, 0))
    monkeypatch.setenv("TRITONEXEC_CACHE_SIZE", "4000")
    cache.put("notes", "new", bytes(2000))
    cache.put("notes", "too large", bytes(5000))
    assert [bool(cache.get("notes", key)) for key in ("old", "new", "too large")] == [False, True, False]
    assert all(path.exists() for path in others)


def test_writers_that_share_the_cache_keep_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_CACHE_SIZE", "20K")
    with ThreadPoolExecutor(4) as pool:  # Each write locks a descriptor of its own, as a process would.
        list(pool.map(lambda number: cache.put("notes", str(number), bytes(984)), range(300)))
    assert 12 << 10 <= stored_bytes(tmp_path) <= 20 << 10


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("TRITONEXEC_CACHE_SIZE", "lots")
    with pytest.raises(tx.Error, match="TRITONEXEC_CACHE_SIZE must be a size"):
        cache.put("notes", "key", b"")
