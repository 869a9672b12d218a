"""The runner of the published models tells a right model from a wrong or a refused one, and records which it is."""

import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import tables
from published import catalogue, comparisons, engine, run
from published.entry import Entry
from published.sources import REVISIONS, Export, Hub, MissingFile
from support import onnx_model


def add_model(folder, name, model, feeds):
    entry = Entry(name, "A job", "None", Export("none", name, "no weights"), lambda folder: feeds)
    for path in (entry.source.path(folder), entry.feeds_path(folder)):
        path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, entry.source.path(folder))
    entry.feeds_path(folder).write_bytes(pickle.dumps(feeds))
    return entry


@pytest.fixture
def relu(tmp_path, monkeypatch):
    """The only model of the catalogue. Its table goes to a page in the same folder."""
    model = onnx_model([make_node("Relu", ["x"], ["y"])], {"x": ["n"]})
    entry = add_model(tmp_path, "relu", model, [{"x": np.linspace(-1, 1, n, dtype=np.float32)} for n in (5, 9)])
    monkeypatch.setattr(catalogue, "ENTRIES", {entry.name: entry})
    monkeypatch.setattr(run, "PAGE", tmp_path / "published.md")
    run.PAGE.write_text("<!-- table: published -->\n<!-- end of table -->\n")
    return entry


def record(folder):
    run.main([str(folder), "--seconds", "0", "--record", "published"])


def recorded(*columns):
    (row,) = tables.read("published", run.PAGE)
    return [row[column] for column in columns]


def test_a_right_model_is_recorded_with_its_feeds_and_compiles(relu, tmp_path):
    record(tmp_path)
    assert recorded("Result", "Error", "Feeds", "Compiles") == ["Right", "0", "2", "1"]


def test_a_model_that_is_wrong_at_a_later_feed_fails_the_run_and_gets_no_speed(relu, tmp_path, monkeypatch):
    theirs = engine.Measurement([[np.ones(3)]] * 3, 1.0, 1.0, 0)
    ours = theirs._replace(outputs=[[np.ones(3)], [np.full(3, 1.01)], [np.ones(3)]])
    monkeypatch.setattr(engine, "measure", lambda name, *rest: ours if name == "tilewright" else theirs)
    with pytest.raises(SystemExit, match="relu: its runs are wrong by 0, 1e-2, 0"):
        record(tmp_path)
    assert recorded("Result", "Speed") == ["**Wrong**", ""]


def test_a_refused_model_fails_the_run_with_the_reason(relu, tmp_path):
    model = onnx_model([make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.STRING)], {"x": [2]})
    add_model(tmp_path, relu.name, model, [{"x": np.ones(2, np.float32)}])
    with pytest.raises(SystemExit, match=r"relu: tilewright failed: .*Cast"):
        record(tmp_path)
    assert recorded("Result") == ["**Fails**"]


def test_a_model_that_was_not_fetched_stops_the_run_before_it_starts(relu, tmp_path, capsys):
    catalogue.ENTRIES["other"] = replace(relu, name="other")
    with pytest.raises(SystemExit):
        record(tmp_path)
    assert "lacks other; run `python -m published.fetch" in capsys.readouterr().err


def test_a_missing_export_names_the_command_that_writes_it(tmp_path):
    with pytest.raises(MissingFile, match=r"published\.exporters\.keras .* keras_unet"):
        catalogue.ENTRIES["keras_unet"].source.fetch(tmp_path)


@pytest.mark.parametrize("comparison", [comparisons.SPECTROGRAM, comparisons.MEAN_SPECTRUM], ids=lambda x: x.label)
def test_a_spectrum_ignores_phase_but_not_pitch_loudness_or_length(comparison):
    def is_right(waveform):
        return comparison.distance([waveform], [tone(0.3)]) <= comparison.tolerance

    def tone(frequency, phase=0.0):
        return np.sin(frequency * np.arange(8000) + phase)

    assert is_right(tone(0.3, phase=2))
    assert not any(map(is_right, [tone(0.4), tone(0.3) / 2, tone(0.3)[:6000], tone(0.3) * np.nan]))


def test_every_hub_file_has_a_pinned_commit():
    sources = [entry.source for entry in catalogue.ENTRIES.values()]
    assert {source.repository for source in sources if isinstance(source, Hub)} <= set(REVISIONS)
