"""What a compile makes of a log. These logs are written by hand, so nothing here is timed."""

import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support import assert_close, configs, random_array
from tilewright.compiler import log as log_format
from tilewright.compiler.records import standing
from tilewright.dispatch import plugins
from tilewright.runtime.options import LogFile, Options
from tilewright.tools.tuning.journal import Journal

KERNEL = "x0: float32[~1000,37]; w1: float32[45,37]; w2: float32[45]; dense(x0, w1, out_dtype=float32); add(%0, w2)"


def here(target="cpu", **options):
    options = Options(target, 2, **options)
    return log_format.DeviceKey.of(options, plugins.installed().resolve(options)[1])._asdict()


def line(config=None, device=None, **changes):
    fields = {
        "format": 1,
        "outcome": "kept",
        "ratio": 0.5,
        "template": "cpu/dense/pack",
        "config": config or {"rows": 3},
    }
    return json.dumps(fields | {"kernel": KERNEL, "shapes": [], "device": here() | (device or {}), "time": 1} | changes)


@pytest.fixture
def applied(layer, log, caplog):
    """Compiles with this text as the log. Returns the dense layer's template and its rows, and the warnings."""
    feeds = {"x": random_array(np.random.default_rng(0), (11, 37))}
    want = tw.compile(layer, "reference").run(feeds)["y"]

    def apply(text, **options):
        log.write_bytes(text if isinstance(text, bytes) else text.encode())
        caplog.clear()
        with configs() as used:
            assert_close(
                tw.compile(layer, threads=2, records=log, **options).run(feeds)["y"], want, 2e-2 if options else 1e-4
            )
        name, config = [(name, config) for name, config in used.items() if "/dense/" in name][-1]
        return (name.rpartition("/")[2], config["rows"]), caplog.messages

    return apply


@pytest.fixture
def default(layer):
    with configs() as used:
        tw.compile(layer, threads=2)
    return "pack", used["cpu/dense/pack"]["rows"]


def test_a_record_chooses_the_template_and_its_knobs(applied):
    assert applied(line()) == (("pack", 3), [])
    assert applied(line({"rows": 2}, template="cpu/dense/nopack")) == (("nopack", 2), [])


def test_a_forced_template_comes_before_a_record(log, rng):
    x = tw.placeholder((tw.dim("any name"), 37))
    y = tw.ops.add(tw.ops.dense(x, tw.constant(random_array(rng, (45, 37)))), tw.constant(random_array(rng, 45)))
    log.write_text(line())
    for options, rows in [({}, 3), ({"template": "pack", "config": {"rows": 2}}, 2)]:
        with configs() as used:
            tw.build([x], y, threads=2, records=log, **options)
        assert used["cpu/dense/pack"]["rows"] == rows


@pytest.mark.parametrize(
    "form",
    [
        lambda text: f"\n\n{text}\n  \n",
        lambda text: f"{text}\r\n\r\n{text}\r\n",
        lambda text: f"\ufeff{text}\n\ufeff{text}\n",
        lambda text: f"{text}\r\n".encode("utf-16"),
        lambda text: f"{text}\n{text[:70]}",
        lambda text: f"{text}\n{text[:4]}",
        lambda text: f"{text[:70]}{text}\n",
        lambda text: f"{text}{text}",
        lambda text: json.dumps(json.loads(text) | {"a later field": 1}, sort_keys=True, separators=",:"),
    ],
)
def test_a_log_may_be_untidy(applied, form):
    assert applied(form(line())) == (("pack", 3), [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda: line()[:70],
        lambda: "\0\xff garbage",
        lambda: "[" * 100_000,
        lambda: "null",
        lambda: line(format="1"),
        lambda: line(ratio=float("nan")),
        lambda: line(ratio=None),
        lambda: line(outcome=["kept"]),
        lambda: line([1]),
        lambda: line(device={"threads": "2"}),
        lambda: line(time=10**400),
    ],
)
def test_a_damaged_line_gets_one_warning_and_the_rest_count(applied, default, log, damage):
    warning = f"{log}: line 1 is damaged, and is left out"
    assert applied(f"{damage()}\n{line({'rows': 2})}\n") == (("pack", 2), [warning])
    assert applied(f"{damage()}\n") == (default, [warning])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"template": "cpu/dense/retired"}, "has no template 'cpu/dense/retired'"),
        ({"template": "cpu/elementwise"}, "has no template 'cpu/elementwise'"),
        ({"config": {"rows": 3, "gone": 1}}, "has no knob 'gone'"),
        ({"config": {"rows": 999}}, "must be one of"),
        ({"config": {"rows": "__import__('os').abort()"}}, "must be one of"),
        ({"config": {"rows": 3.0}}, "must be one of"),
        ({"config": {"rows": True}}, "must be one of"),
        ({"device": {"name": "Another Processor"}}, "Another Processor, threads=2 are not applied"),
        ({"device": {"stand_in": True}}, "on an emulator"),
        ({"device": {"threads": 8}}, "threads=8 are not applied"),
        ({"device": {"target": "cpu:znver9"}}, "cpu:znver9"),
        ({"device": {"precision": "float16"}}, "float16 are not applied"),
        ({"device": {"winograd": False}}, "no Winograd are not applied"),
        ({"kernel": "another"}, "no record for any kernel of this model"),
        ({"outcome": "confirmed"}, "stopped before any winner was checked"),
    ],
)
def test_a_record_that_does_not_hold_gets_one_warning_and_the_default(
    applied, default, layer, log, caplog, changes, words
):
    chosen, warnings = applied(f"{line(**changes)}\n" * 3)
    assert (chosen, len(warnings)) == (default, 1)
    assert words in warnings[0]
    with configs() as used:
        tw.compile(layer, threads=2, records=log)
    assert (used, caplog.messages) == ({}, warnings[:1] * 2)  # The cache says it again.


def test_logs_merge_by_concatenation_in_any_order(applied):
    records = [
        line({"rows": 1}, ratio=0.1),
        line({"rows": 1}, outcome="dropped", time=2),
        line({"rows": 2}, ratio=0.2, time=9),
        line({"rows": 2}, outcome="wrong", ratio=None),
        line({"rows": 3}, ratio=0.7),
        line({"rows": 4}, ratio=0.8, time=5),
        line({"rows": 5}, ratio=0.1, outcome="confirmed"),
        line({"rows": 7}, ratio=0.1, device={"name": "Another Processor"}),
    ]
    for seed in range(4):
        random.Random(seed).shuffle(records)
        assert applied("\n".join(records)) == (("pack", 3), [])


def test_an_export_takes_a_real_devices_records_and_says_so(layer, log, tmp_path, caplog):
    for stand_in in (False, True):
        log.write_text(line(device={"name": "The Board", "stand_in": stand_in}))
        caplog.clear()
        with configs() as used:
            tw.export(layer, tmp_path / "export", threads=2, records=log)
        assert (used["cpu/dense/pack"]["rows"] == 3) != stand_in
        assert ("are not applied" if stand_in else "the export takes the records of") in caplog.text
        assert "The Board" in caplog.text


def test_a_log_that_cannot_be_read_is_an_error(layer, log):
    with pytest.raises(tw.Error, match=r"tuned\.jsonl: No such file"):
        tw.compile(layer, records=log)
    with pytest.raises(tw.Error, match="not a regular file"):
        tw.compile(layer, records=log.parent)
    log.write_text(f"{line()}\n{line(format=7)}\n")
    with pytest.raises(tw.Error, match="line 2: the record has format version 7, and this release reads up to 1"):
        tw.compile(layer, records=log)


@pytest.mark.parametrize("ending", ["", "\n", "\r\n", '\n{"format": 1, "outc', "\n{"])
def test_adding_to_a_log_keeps_every_whole_record(log, ending):
    log.write_bytes(f"{line()}{ending}".encode())
    (record,) = Journal(log).records

    def add(number):
        journal = Journal(log)
        for n in range(20):
            journal.add([record._replace(note=f"{number} {n}" + "é" * 9000)])

    threads = [threading.Thread(target=add, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    records, warnings = log_format.parse(LogFile.read(log))
    assert (len({each.note for each in records}), len(log.read_text().splitlines()), warnings) == (61, 61, [])


def test_a_log_of_format_1_still_applies(log, caplog):
    """Never write format1.jsonl again: it stands for the logs that users have."""
    from support import small_network

    stored = Path(__file__).with_name("format1.jsonl")
    records, warnings = log_format.parse(LogFile.read(stored))
    assert (len(records), warnings) == (len(stored.read_text().splitlines()), [])
    assert "".join(record.line() for record in records) == stored.read_text()
    log.write_text(
        "".join(record._replace(device=log_format.DeviceKey(**here("cpu:x86-64"))).line() for record in records)
    )
    with configs() as used:
        tw.compile(small_network(), "cpu:x86-64", threads=2, records=log)
    assert standing(records)
    best = [candidates[0] for candidates in standing(records).values()]
    assert any(used.get(each.name, {}).items() >= each.config.items() for each in best)  # Newer knobs get defaults.
    assert not caplog.text
