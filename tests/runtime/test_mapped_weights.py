"""Large weights are mapped from the cache, and large files are known without being read. Here "large" is 1 MB."""

import gc
import os
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import onnx_model, run_python
from tilewright.compiler import files
from tilewright.runtime import cache, mapping, stamps, weight_files

LENGTH = 150_001
X = {"x": np.full(LENGTH, 2, "f")}


@pytest.fixture(autouse=True)
def in_miniature(monkeypatch, tmp_path):
    monkeypatch.setattr(weight_files, "MAPPED_FROM_BYTES", 1 << 20)
    monkeypatch.setattr(weight_files, "_ALWAYS_MAPPED_FROM_BYTES", 1 << 20)
    monkeypatch.setattr(files, "_STAMPED_FROM_BYTES", 1 << 20)
    probe = tmp_path / "probe"
    probe.write_bytes(b"1")
    os.utime(probe, (1, 1))
    with open(probe, "rb") as file:
        if not stamps.can_stamp(file.fileno(), probe.stat()):
            pytest.skip("files on this file system have no stamps")
        try:
            mapping.MappedFile(file.fileno(), 1)
        except OSError:
            pytest.skip("this file system has no leases")
    yield
    gc.collect()


def scaling(*factors):
    """A model with one weight for each factor, and its result for `X`."""
    weights = {f"w{n}": np.arange(LENGTH, dtype="f") % 7 + factor for n, factor in enumerate(factors)}
    names = ["x", *(f"t{n}" for n in range(1, len(factors))), "y"]
    nodes = [make_node("Mul", [names[n], f"w{n}"], [names[n + 1]]) for n in range(len(factors))]
    return onnx_model(nodes, X, weights=weights), 2 * np.prod(list(weights.values()), 0)


def compiled(model, **options):
    """The model, and whether the compiler had to run."""
    gc.collect()
    reports = []
    return tw.compile(model, **options, progress=lambda *report: reports.append(report)), bool(reports)


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def flip_a_bit_and_restore_the_times(path, offset):
    status = path.stat()
    time.sleep(0.02)  # The change time is as coarse as the kernel's tick.
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x40]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_hit_reads_neither_the_model_nor_its_weights(cache_dir, tmp_path, monkeypatch):
    model, want = scaling(1, 2, 3)
    path = tmp_path / "m.onnx"
    onnx.save(model, path)
    os.utime(path, (1, 1))
    first, _ = compiled(path)
    (stored,) = cache_dir.glob("*.tww")
    assert is_mapped(stored)
    del first
    gc.collect()
    assert not is_mapped(stored)

    monkeypatch.setattr(weight_files, "_require_digest", lambda *_: pytest.fail("a weight was hashed"))
    before = bytes_read()
    second, missed = compiled(path)
    assert bytes_read() - before < want.nbytes / 2
    assert not missed
    assert is_mapped(stored)
    np.testing.assert_array_equal(second.run(X)["y"], want)
    assert {entry.stat().st_mode & 0o777 for entry in cache_dir.iterdir()} == {0o600}


def test_a_model_is_known_by_its_content_even_if_its_size_and_times_are_restored(tmp_path):
    model, want = scaling(1, 2)
    path = tmp_path / "m.onnx"
    onnx.save(model, path)
    os.utime(path, (1, 1))
    assert [compiled(path)[1], compiled(path)[1]] == [True, False]
    # The stamp serves a compile with other options too, which then hashes the blocks that it reads.
    np.testing.assert_array_equal(compiled(path, winograd=False)[0].run(X)["y"], want)
    flip_a_bit_and_restore_the_times(path, path.read_bytes().index(model.graph.initializer[1].raw_data) + 5002)
    changed, missed = compiled(path)
    assert missed
    assert np.flatnonzero(changed.run(X)["y"] != want).tolist() == [1250]


def test_a_file_that_changes_after_its_stamp_was_found_is_not_read(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(bytes(2 << 20))
    assert files.File(path, "it").digest
    assert not stamps.path_for(path.stat()).exists(), "it could still change within the same tick"
    os.utime(path, (1, 1))
    files.File(path, "it").close()
    file = files.File(path, "it")
    flip_a_bit_and_restore_the_times(path, 5000)
    with pytest.raises(tw.Error, match="changed while it was being compiled"):
        file.read(5000, 1)
    file.close()


@pytest.mark.parametrize("damage", ["altered", "cut", "emptied", "altered table", "another's"])
def test_a_damaged_file_costs_a_recompile_and_is_mended(cache_dir, damage):
    model, want = scaling(1, 2)
    compiled(model)
    gc.collect()
    (path,) = cache_dir.glob("*.tww")
    if damage.startswith("altered"):
        flip_a_bit_and_restore_the_times(path, 700_000 if damage == "altered" else path.stat().st_size - 20)
    elif damage == "another's":
        compiled(scaling(3, 4)[0])
        (other,) = set(cache_dir.glob("*.tww")) - {path}
        other.replace(path)
    else:
        os.truncate(path, 700_000 if damage == "cut" else 0)
    for expect_miss in (True, False):
        result, missed = compiled(model)
        assert missed == expect_miss
        np.testing.assert_array_equal(result.run(X)["y"], want)
        del result


def test_a_file_without_its_stamp_is_checked_and_not_compiled_again(cache_dir):
    model, want = scaling(1, 2)
    compiled(model)
    (stamp,) = cache_dir.glob("*.tws")
    stamp.write_bytes(b"\xff" * 64)
    result, missed = compiled(model)
    assert not missed
    assert stamp.read_bytes().isalnum()
    np.testing.assert_array_equal(result.run(X)["y"], want)


@pytest.mark.parametrize("change", ["truncated", "overwritten", "cleared"])
def test_no_change_to_the_cache_reaches_a_running_model(cache_dir, change):
    model, want = scaling(1, 2)
    running, _ = compiled(model)
    (path,) = cache_dir.glob("*.tww")
    assert is_mapped(path)
    if change == "cleared":
        cache.clear()
    elif change == "truncated":
        os.truncate(path, 0)
    else:
        path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(running.run(X)["y"], want)


def test_a_forked_child_is_protected_too(tmp_path):
    model, want = scaling(1, 2)
    onnx.save(model, tmp_path / "m.onnx")
    script = """
        import gc, os, sys, numpy as np, tilewright as tw
        from tilewright.runtime import cache, weight_files
        weight_files.MAPPED_FROM_BYTES = weight_files._ALWAYS_MAPPED_FROM_BYTES = 1 << 20
        model = tw.compile(sys.argv[1])
        (path,) = cache.folder().glob("*.tww")
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            assert str(path) in open("/proc/self/maps").read()
            path.write_bytes(b"")
        print(model.run({"x": np.full(model.inputs[0].shape, 2, "f")})["y"].sum(dtype=float), flush=True)
        os._exit(0)
    """
    assert [*map(float, run_python(script, tmp_path / "m.onnx").split())] == [want.sum(dtype=float)] * 2


@pytest.mark.parametrize("obstacle", ["a writer", "small pages"])
def test_a_file_that_should_not_be_mapped_is_read(cache_dir, monkeypatch, obstacle):
    model, want = scaling(1, 2)
    compiled(model)
    gc.collect()
    (path,) = cache_dir.glob("*.tww")
    if obstacle == "small pages":  # The file is smaller than a huge page.
        monkeypatch.setattr(weight_files, "_ALWAYS_MAPPED_FROM_BYTES", 1 << 30)
    with open(path, "r+b" if obstacle == "a writer" else "rb"):
        result, missed = compiled(model)
        assert not missed
        assert not is_mapped(path)
    np.testing.assert_array_equal(result.run(X)["y"], want)


def test_entries_share_a_large_file_if_they_want_half_of_it(cache_dir):
    for factors, total in [((1, 2, 3), 3), ((1, 2, 4), 4), ((1, 5, 6), 7)]:
        model, want = scaling(*factors)
        compiled(model)
        assert sum(path.stat().st_size for path in cache_dir.glob("*.tww")) // want.nbytes == total
        result, missed = compiled(model)
        assert not missed
        np.testing.assert_array_equal(result.run(X)["y"], want)
        del result


def test_a_model_larger_than_the_usual_limit_is_cached_and_evicted_like_any_other(monkeypatch):
    monkeypatch.setattr(cache, "_BASE_LIMIT_BYTES", 1 << 20)
    models = [scaling(n, n + 10)[0] for n in range(4)]
    misses = []
    for n in (0, 1, 2, 0, 3, 0, 1):
        misses.append(compiled(models[n])[1])
        time.sleep(0.02)  # Files that are touched in one tick have no order.
    assert misses == [True, True, True, False, True, False, True]


def test_a_full_disk_costs_only_the_entry(cache_dir, monkeypatch, caplog):
    usage = weight_files.shutil.disk_usage(cache_dir.parent)
    monkeypatch.setattr(weight_files.shutil, "disk_usage", lambda path: usage._replace(free=1 << 20))
    model, want = scaling(1, 2)
    np.testing.assert_array_equal(tw.compile(model).run(X)["y"], want)
    assert "No space left" in caplog.text
    assert not any(cache_dir.iterdir())
