"""`tw.patch_onnxruntime`. The tests with real libraries are in tests/clients."""

import copy
import importlib
import json
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal
from onnxruntime import InferenceSession, IOBinding

import tilewright as tw
from session_models import REFUSED, SHIFT, W, X, serialised
from support import run_python


class Library(InferenceSession):
    """A library's own session, which was defined before any patch."""

    def __init__(self, model):
        super().__init__(model, providers=["CPUExecutionProvider"])
        self._model = self._output_names = model  # These names are its own to use.

    def run(self, x):
        return super().run(["y"], {"x": x})[0]

    def run_by_name_of_the_base(self, x):
        return InferenceSession.run(self, ["y"], {"x": x})[0]

    def __getstate__(self):
        return {"model": self._model}

    def __setstate__(self, state):
        self.__init__(state["model"])


def is_ours(session):
    return isinstance(session, tw.InferenceSession)


def members():
    owners = (onnxruntime, InferenceSession, IOBinding, onnxruntime.SessionOptions, onnxruntime.RunOptions)
    return [dict(vars(owner)) for owner in owners]


def test_names_that_were_imported_before_make_our_sessions(monkeypatch):
    before = InferenceSession(SHIFT)
    with tw.patch_onnxruntime():
        monkeypatch.setattr("onnxruntime.capi._pybind_state.InferenceSession", None)  # Nothing may reach its engine.
        session = InferenceSession(path_or_bytes=SHIFT, sess_options=onnxruntime.SessionOptions())
        derived = Library(SHIFT)
        assert (is_ours(session), isinstance(session, onnxruntime.InferenceSession)) == (True, True)
        assert (is_ours(derived), isinstance(derived, Library), is_ours(before)) == (True, True, False)
        assert_array_equal(derived.run_by_name_of_the_base(X), X + W)
        assert_array_equal(before.run(["y"], {"x": X})[0], X + W)
        assert is_ours(pickle.loads(pickle.dumps(derived)))
        binding = IOBinding(session)
    assert_array_equal(copy.deepcopy(derived).run(X), X + W)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_array_equal(binding.copy_outputs_to_cpu()[0], X + W)


def test_the_real_binding_needs_the_patch():
    with pytest.raises(tw.Error, match=r"call its io_binding\(\)"):
        IOBinding(tw.InferenceSession(SHIFT))


def test_a_lora_adapter_is_an_error(tmp_path):
    adapter = onnxruntime.AdapterFormat()
    adapter.set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(W)})
    adapter.export_adapter(str(tmp_path / "adapter"))
    loaded = onnxruntime.LoraAdapter()
    loaded.Load(str(tmp_path / "adapter"))
    options = onnxruntime.RunOptions()
    session = tw.InferenceSession(SHIFT)
    assert_array_equal(session.run(None, {"x": X}, options)[0], X + W)
    options.add_active_adapter(loaded)
    with pytest.raises(tw.Error, match="LoRA adapter"):
        session.run(None, {"x": X}, options)
    with tw.patch_onnxruntime():
        options = onnxruntime.RunOptions()
        assert_array_equal(session.run(None, {"x": X}, options)[0], X + W)
        options.add_active_adapter(loaded)
        with pytest.raises(tw.Error, match="LoRA adapter"):
            session.run(None, {"x": X}, options)


def test_patches_nest_pass_on_options_and_undo_themselves():
    before = members()
    outer = tw.patch_onnxruntime(threads=3)
    with pytest.raises(KeyError), tw.patch_onnxruntime("reference"):  # noqa: PT012
        model = InferenceSession(SHIFT)._model
        assert (model.target, model.threads) == ("reference", 3)
        raise KeyError
    assert InferenceSession(SHIFT)._model.target != "reference"
    outer.undo()
    outer.undo()
    assert members() == before
    assert not is_ours(InferenceSession(SHIFT))


def test_a_seed_comes_from_the_patch_or_from_set_seed():
    noise = serialised("noise (float[64] x) => (float[64] y) { y = RandomUniformLike(x) }")

    def drawn():
        return InferenceSession(noise).run(None, {"x": np.zeros(64, np.float32)})[0].tolist()

    with tw.patch_onnxruntime(seed=5):
        seeded = drawn()
    with tw.patch_onnxruntime():
        assert drawn() != seeded
        onnxruntime.set_seed(5)
        assert drawn() == seeded


def test_a_refused_model_raises_and_is_logged_for_those_who_catch_that(caplog):
    with tw.patch_onnxruntime(), pytest.raises(tw.Error, match="Mystery"):
        InferenceSession(REFUSED)
    assert "Mystery" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"), [({"shapes": {}}, "no option 'shapes'"), ({"precision": "half"}, "precision must be")]
)
def test_bad_options_leave_no_patch(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.patch_onnxruntime(**options)
    assert not is_ours(InferenceSession(SHIFT))


def test_it_stands_for_onnxruntime_where_that_is_not_installed(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("onnxruntime.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with tw.patch_onnxruntime("reference"):
        import onnxruntime as ort
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

        assert importlib.util.find_spec("onnxruntime")
        options = ort.SessionOptions()
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        session = ort.InferenceSession(SHIFT, options, ["CPUExecutionProvider"])
        (value,) = session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})
        assert (session._model.target, type(value)) == ("reference", ort.OrtValue)
        assert_array_equal(value.numpy(), X + W)
        with pytest.raises(InvalidArgument):
            session.run(None, {"x": W})
        with pytest.raises(AttributeError, match="not installed"):
            ort.ModelCompiler  # noqa: B018
    with pytest.raises(ImportError):
        importlib.import_module("onnxruntime")


def test_spawned_workers_are_patched_too(tmp_path):
    (tmp_path / "m.onnx").write_bytes(SHIFT)
    (tmp_path / "main.py").write_text(
        """
import multiprocessing

def work():
    from onnxruntime import InferenceSession
    print(InferenceSession("m.onnx")._model.threads)

if __name__ == "__main__":
    import tilewright as tw
    tw.patch_onnxruntime(threads=3)
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
"""
    )
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout == "3\n", done.stderr


@pytest.mark.long
def test_a_race_still_reaches_the_real_one(tmp_path):
    """Only ONNX Runtime refuses a file of an IR version from the future."""
    (tmp_path / "m.onnx").write_bytes(serialised("g (float[3] x) => (float[3] y) { y = Relu(x) }", ir_version=99))
    script = """
        import tilewright as tw
        from tilewright.tools.cli import command
        tw.patch_onnxruntime()
        command(["bench", "m.onnx", "--compare", "--seconds", "0", "--json"], standalone_mode=False)
    """
    assert "Unsupported model IR version" in json.dumps(json.loads(run_python(script, cwd=tmp_path)))
