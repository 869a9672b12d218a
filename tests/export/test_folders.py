"""An export's folder loses nothing: not to another export, a failure, a kill or a race."""

import errno
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from export_cases import contents, rewrite_manifest
from support import onnx_model, run_python
from tilewright.runtime import manifest

X = np.arange(7, dtype="float32")


def scaling(factor, output="y"):
    weights = {"w": np.float32(factor) + X}
    return onnx_model([make_node("Mul", ["x", "w"], [output])], {"x": X}, [output], weights)


def factor_of(folder):
    """Which `scaling` the folder holds."""
    (y,) = tw.load(folder, threads=1).run({"x": X + 1}).values()
    np.testing.assert_array_equal(y, (y[0] + X) * (X + 1))
    return y[0]


@pytest.fixture
def folder(tmp_path):
    tw.export(scaling(1), tmp_path / "out", threads=1)
    (tmp_path / "out/notes.txt").write_text("mine")
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["decoder", "Model"])
def test_an_export_of_another_name_is_refused_before_any_work(folder, name):
    before = contents(folder)
    with pytest.raises(tw.Error, match=rf"holds the export 'model', which '{name}' would replace; give each a folder"):
        tw.export(b"not even read", folder, name=name)
    assert contents(folder) == before


def test_another_model_whose_file_has_the_same_name_is_refused(tmp_path):
    for part, factor in (("encoder", 1), ("decoder", 2)):
        (tmp_path / part).mkdir()
        (tmp_path / part / "model.onnx").write_bytes(scaling(factor, part).SerializeToString())
    tw.export(tmp_path / "encoder/model.onnx", tmp_path / "out")
    with pytest.raises(tw.Error, match=r"another model, \(x\) -> \(encoder\).*pass the name 'model'"):
        tw.export(tmp_path / "decoder/model.onnx", tmp_path / "out")
    assert factor_of(tmp_path / "out") == 1
    tw.export(tmp_path / "decoder/model.onnx", tmp_path / "out", name="model")
    assert factor_of(tmp_path / "out") == 2


def test_an_edited_header_is_kept_beside_the_new_one(folder, caplog):
    (folder / "model.h").write_text("edited")
    tw.export(scaling(2), folder)
    (kept,) = folder.glob("model.h.*")
    assert kept.read_text() == "edited"
    assert kept.name in caplog.text
    assert factor_of(folder) == 2


def test_a_users_file_is_not_overwritten(folder):
    files = manifest.read(folder)["files"]
    del files["model.h"]
    rewrite_manifest(folder, files=files)
    before = contents(folder)
    with pytest.raises(tw.Error, match=r"model\.h: it is not part of the earlier export"):
        tw.export(scaling(2), folder)
    assert contents(folder) == before


def test_files_that_the_new_export_lacks_go_unless_they_were_edited(folder):
    listed = {name: [4, manifest.digest(b"ours")] for name in ("model.vendor", "model.source")}
    rewrite_manifest(folder, files=manifest.read(folder)["files"] | listed)
    (folder / "model.vendor").write_text("ours")
    (folder / "model.source").write_text("edited")
    tw.export(scaling(2), folder)
    assert not (folder / "model.vendor").exists()
    assert (folder / "model.source").read_text() == "edited"


# A child for each step that changes the folder is killed just before it. Each child has a copy of the start.
KILLS = """
    import itertools, os, shutil, signal, sys, tilewright as tw
    path, start, home = sys.argv[1:]
    tw.export(path, f"{home}/whole", threads=1)
    for step in itertools.count():
        folder = f"{home}/{step}"
        if os.path.exists(start):
            shutil.copytree(start, folder)
        if not (child := os.fork()):
            steps = itertools.count()
            def kill(event, arguments):
                is_change = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (
                    event == "open" and arguments[2] & os.O_CREAT
                )
                if is_change and str(arguments[0]).startswith(folder) and next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
            sys.addaudithook(kill)
            tw.export(path, folder, threads=1)
            os._exit(0)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            print(step, status)
            break
"""


def killed_folders(start, tmp_path):
    (tmp_path / "model.onnx").write_bytes(scaling(2).SerializeToString())
    count, status = map(int, run_python(KILLS, tmp_path / "model.onnx", start, tmp_path / "kills").split())
    assert status == 0
    assert count > 12
    return [tmp_path / "kills" / str(step) for step in range(count)]


def test_a_kill_at_any_step_of_exporting_again_leaves_one_whole_version(folder, tmp_path):
    (folder / "example.c").write_text("edited")
    factors = []
    for killed in killed_folders(folder, tmp_path):
        assert set(os.listdir(folder)) <= set(os.listdir(killed))
        before = contents(killed)
        factors.append(factor_of(killed))
        assert contents(killed) == before  # So a folder that cannot be written to opens as well.
        tw.export(scaling(2), killed, threads=1)
        assert contents(killed) == contents(tmp_path / "kills/whole") | {"notes.txt": b"mine", "example.c": b"edited"}
    assert [factor for factor, _ in itertools.groupby(factors)] == [1, 2]


def test_a_kill_at_any_step_of_a_first_export_does_not_block_the_next(tmp_path):
    for killed in killed_folders(tmp_path / "absent", tmp_path):
        tw.export(scaling(2), killed, threads=1)
        assert contents(killed) == contents(tmp_path / "kills/whole")


@pytest.mark.parametrize(("moved_out", "moved_in"), [(2, 0), (6, 0), (6, 3)])
def test_a_folder_that_the_first_release_was_killed_in(folder, tmp_path, moved_out, moved_in):
    names = [path.name for path in tw.export(scaling(2), tmp_path / "new", threads=1)]
    staging = shutil.copytree(tmp_path / "new", folder / ".writing-k3_x9qa0")
    (staging / "earlier").mkdir()
    for name in names[:moved_out]:
        (folder / name).rename(staging / "earlier" / name)
    for name in names[:moved_in]:
        (staging / name).rename(folder / name)
    (folder / ".writing-notes").write_text("mine too")
    tw.export(scaling(2), folder, threads=1)
    assert contents(folder) == contents(tmp_path / "new") | {"notes.txt": b"mine", ".writing-notes": b"mine too"}


def test_each_file_and_then_its_name_is_on_the_disk_before_the_earlier_one_goes(folder, monkeypatch):
    synced, fsync, replace = set(), os.fsync, os.replace

    def noting(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def checking(source, destination):
        assert {path.stat().st_ino for path in (source, source.parent, folder)} <= synced
        replace(source, destination)

    monkeypatch.setattr(os, "fsync", noting)
    monkeypatch.setattr(os, "replace", checking)
    tw.export(scaling(2), folder)
    assert factor_of(folder) == 2


def failing_once(monkeypatch, function, call, failure):
    real, calls = getattr(os, function), itertools.count()

    def failing(*arguments):
        if next(calls) == call:
            raise failure(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, function, failing)


@pytest.mark.parametrize(("function", "call"), [("fsync", 0), ("fsync", 4), ("rename", 0)])
def test_a_failure_while_writing_leaves_the_earlier_export_as_it_was(folder, monkeypatch, function, call):
    before = contents(folder)
    failing_once(monkeypatch, function, call, OSError)
    with pytest.raises(tw.Error, match=r"cannot write the export: No space left on device$"):
        tw.export(scaling(2), folder)
    assert contents(folder) == before


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failure_while_moving_the_files_in_leaves_the_new_export(folder, monkeypatch, failure):
    names = sorted(os.listdir(folder))
    failing_once(monkeypatch, "replace", 2, failure)
    with pytest.raises(tw.Error if failure is OSError else failure, match="No space left"):
        tw.export(scaling(2), folder)
    assert factor_of(folder) == 2
    if failure is OSError:
        tw.export(scaling(2), folder)
    assert sorted(os.listdir(folder)) == names


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_first_export_that_fails_removes_only_what_it_made(tmp_path, monkeypatch, is_shared):
    folder = tmp_path / "out"

    def failing(*arguments):
        if is_shared:
            (folder / "notes.txt").write_text("mine")
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(tw.Error, match="Input/output error"):
        tw.export(scaling(1), folder)
    assert contents(tmp_path) == ({"out": False, "out/notes.txt": b"mine"} if is_shared else {})


@pytest.mark.parametrize("names", ["aaaa", "abcd"])
def test_exports_that_race_leave_one_of_them_whole(tmp_path, monkeypatch, names):
    barrier, digest, waited = threading.Barrier(len(names), timeout=120), manifest.digest, threading.local()

    def together(data):
        if not vars(waited):  # Each has compiled by now, and none has written.
            waited.done = barrier.wait()
        return digest(data)

    def export(number):
        try:
            tw.export(scaling(number), tmp_path / "out", name=names[number], threads=1)
        except tw.Error as problem:
            return str(problem)

    with monkeypatch.context() as patch, ThreadPoolExecutor(len(names)) as pool:
        patch.setattr(manifest, "digest", together)
        refusals = list(pool.map(export, range(len(names))))
    assert sum("it holds the export" in text for text in filter(None, refusals)) == len(set(names)) - 1
    assert refusals.count(None) == names.count("a")
    assert refusals[int(factor_of(tmp_path / "out"))] is None
    assert len(os.listdir(tmp_path / "out")) == 6


@pytest.mark.parametrize("reads", range(3))
def test_a_load_that_an_export_overtakes_gets_one_version(folder, monkeypatch, reads):
    read_file, calls = manifest.read_file, itertools.count()

    def overtaken(*arguments):
        data = read_file(*arguments)
        if next(calls) == reads:
            tw.export(scaling(2), folder)
        return data

    monkeypatch.setattr(manifest, "read_file", overtaken)
    assert factor_of(folder) == 2
