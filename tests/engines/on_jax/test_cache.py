"""Compiled programs on disk."""

import os

import pytest
from harness import in_new_process

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]

FIT = """
    from sparkgap.engines.jax import cache
    cache._WORTH_KEEPING_SECONDS = 0
    import harness, models
    harness.matches_cpu(models.CNN, limit_train_batches=2)
    print(harness.Counts.now() and len(cache.compile_times))
"""


def test_a_second_process_compiles_nothing_and_a_damaged_entry_is_made_again(tmp_path):
    def compiles():
        return int(in_new_process(FIT, XDG_CACHE_HOME=str(tmp_path), JAX_ENABLE_COMPILATION_CACHE=None).stdout)

    assert compiles() > 1 and compiles() == 0
    largest = max((tmp_path / "sparkgap" / "jax").iterdir(), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:-9])
    assert compiles() == 1


def test_the_entries_unused_for_longest_make_room(tmp_path, monkeypatch):
    from sparkgap.engines.jax import cache

    for age, name in enumerate("bca"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (0, 100 - age))
    monkeypatch.setattr(cache, "MAX_BYTES", 25)
    cache._evict(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["b", "c"]
