"""The build cache, which needs no peer."""

import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.peers.cache import cached, run_build_step


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_parallel_users_share_one_build_for_each_definition():
    built = []

    def build(folder):
        run_build_step("peer", [sys.executable, "-c", ""])
        built.append(folder)

    with ThreadPoolExecutor(8) as pool:
        folders = set(pool.map(lambda text: cached("peer", [text], build), [b"a", b"b"] * 4))
    assert len(folders) == 2
    assert sorted(built) == sorted(folders)


def test_an_interrupted_build_starts_again_from_nothing():
    def interrupted(folder):
        (folder / "half").touch()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        cached("peer", [], interrupted)
    folder = cached("peer", [], lambda folder: (folder / "whole").touch())
    assert (folder / "whole").exists()
    assert not (folder / "half").exists()


@pytest.mark.parametrize(("ci", "outcome"), [("", unittest.SkipTest), ("true", RuntimeError)])
def test_a_failed_build_is_a_skip_except_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    # Both are caught, or a wrong skip would skip this test.
    with pytest.raises((unittest.SkipTest, RuntimeError), match="the reason") as raised:
        run_build_step("peer", [sys.executable, "-c", "raise SystemExit('the reason')"])
    assert raised.type is outcome
