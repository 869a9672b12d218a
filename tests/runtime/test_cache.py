import os

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import assert_close, onnx_model, random_array, run_python, small_network
from tilewright.runtime import cache


def compiled(model, **options):
    """The model, and whether the compiler had to run."""
    reports = []
    return tw.compile(model, **options, progress=lambda *report: reports.append(report)), bool(reports)


def test_a_hit_loads_neither_onnx_nor_the_compiler(tmp_path):
    onnx.save(small_network(("n", 8, "size", 9)), tmp_path / "m.onnx")
    script = """
        import sys, numpy as np, tilewright as tw
        print(tw.compile(sys.argv[1]).run({"x": np.ones((2, 8, 7, 9), "f")})["y"].tolist())
        heavy = ("onnx", "google", "pluggy", "tilewright.lower", "tilewright.schedule", "tilewright.ops")
        print(any(name.startswith(heavy) for name in sys.modules))
    """
    miss, hit = (run_python(script, tmp_path / "m.onnx").splitlines() for _ in range(2))
    assert (miss[0], miss[1], hit[1]) == (hit[0], "True", "False")


def test_the_key_is_the_content_and_the_options():
    shape = ("n", 8, 9, 9)
    assert [compiled(small_network(shape), threads=2)[1] for _ in range(2)] == [True, False]
    assert compiled(small_network(shape, seed=1), threads=2)[1]
    assert compiled(small_network(shape), threads=1)[1]
    assert compiled(small_network(shape), threads=2, shapes={"x": (1, 8, 9, 9)})[1]


def test_a_hit_still_checks_sizes():
    compiled(small_network((1, 8, "h", 9)))
    model, missed = compiled(small_network((1, 8, "h", 9)))
    assert not missed
    with pytest.raises(tw.Error, match="does not fit axis H"):
        model.run({"x": np.ones((1, 8, 2, 9), "f")})


@pytest.mark.parametrize("where", [0, 9, 13, 20, 60, 0.3, 0.6, -1, "cut", "empty", "longer"])
def test_damage_costs_a_recompile_and_is_mended(cache_dir, rng, where):
    feeds = {"x": random_array(rng, (1, 8, 20, 20))}
    want = tw.compile(small_network()).run(feeds)["y"]
    (entry,) = cache_dir.iterdir()
    data = bytearray(entry.read_bytes())
    if isinstance(where, str):
        data = {"cut": data[:-100], "empty": b"", "longer": data + b"."}[where]
    else:
        data[where if isinstance(where, int) else int(where * len(data))] ^= 0x11
    entry.write_bytes(data)
    for expect_miss in (True, False):
        model, missed = compiled(small_network())
        assert missed == expect_miss
        assert_close(model.run(feeds)["y"], want, 0)


def test_a_cache_that_cannot_be_written_costs_a_recompile(cache_dir, caplog):
    cache_dir.write_text("a file where the folder should be, which stops even root")
    for _ in range(2):
        model, missed = compiled(small_network())
        assert missed
        assert model.run({"x": np.zeros((1, 8, 20, 20), "f")})["y"].shape == (1, 10, 1, 1)
    assert "TILEWRIGHT_CACHE_DIR" in caplog.text


def test_the_least_recently_used_go_first_and_strangers_stay(cache_dir, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    models = [
        onnx_model([make_node("Add", ["x", "w"], ["y"])], {"x": (1,)}, weights={"w": np.full(100_000, n, "f")})
        for n in range(3)
    ]
    compiled(models[0])
    compiled(models[1])
    (cache_dir / "notes.txt").write_text("not ours")
    for path, _ in cache.entries():
        os.utime(path, (1, 1))
    assert [compiled(models[n])[1] for n in (0, 2, 0, 1)] == [False, True, False, True]
    assert len(list(cache_dir.glob("*.tww"))) == 2
    cache.clear()
    assert [path.name for path in cache_dir.iterdir()] == ["notes.txt"]


def adding(value):
    return onnx_model([make_node("Add", ["x", "w"], ["y"])], {"x": (3,)}, weights={"w": np.full(3, value, "f")})


def mode_of(path):
    return path.stat().st_mode & 0o777


def test_an_entry_is_private_from_its_first_moment(cache_dir, monkeypatch):
    cache_dir.mkdir()
    cache_dir.chmod(0o755)
    modes = []
    list_contents = cache._entry_contents

    def watched(*arguments):
        modes.extend(map(mode_of, cache_dir.iterdir()))
        yield from list_contents(*arguments)

    monkeypatch.setattr(cache, "_entry_contents", watched)
    umask = os.umask(0)
    try:
        tw.compile(adding(1))
    finally:
        os.umask(umask)
    assert [*modes, *map(mode_of, cache_dir.iterdir())] == [0o600, 0o600]
    assert mode_of(cache_dir) == 0o755


def test_the_next_write_closes_earlier_entries_and_touches_nothing_else(cache_dir, tmp_path):
    cache_dir.mkdir()
    readable = cache_dir / f"{'a' * 32}.twc"
    partial = cache_dir / f"{'b' * 32}.{'c' * 16}.tmp"
    writable = cache_dir / f"{'d' * 32}.twc"
    notes = cache_dir / "notes.txt"
    linked = tmp_path / "linked"
    for path in (readable, partial, writable, notes, linked):
        path.write_bytes(b"weights")
        path.chmod(0o664 if path == writable else 0o644)
    (cache_dir / f"{'e' * 32}.twc").symlink_to(linked)
    tw.compile(adding(1))
    assert [*map(mode_of, (readable, partial, notes, linked))] == [0o600, 0o600, 0o644, 0o644]
    assert not writable.exists()


@pytest.mark.parametrize("doubt", ["writable", "another user's", "renamed"])
def test_an_entry_that_another_user_could_have_put_there_is_not_run(cache_dir, doubt, monkeypatch, caplog):
    tw.compile(adding(1))
    (entry,) = cache_dir.iterdir()
    if doubt == "writable":
        entry.chmod(0o666)
    elif doubt == "renamed":
        tw.compile(adding(2))
        (other,) = set(cache_dir.iterdir()) - {entry}
        other.replace(entry)
    elif os.geteuid() == 0:
        os.chown(entry, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    model, missed = compiled(adding(1))
    assert missed
    assert model.run({"x": np.zeros(3, "f")})["y"].tolist() == [1, 1, 1]
    assert ("renamed" if doubt == "renamed" else "another user could have written it") in caplog.text
