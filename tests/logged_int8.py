"""Builds a product of 8-bit integers with a tuning log that holds one record for it."""

import json

import numpy as np

import tilewright as tw
from support import assert_close
from tilewright.compiler.log import DeviceKey
from tilewright.dispatch import plugins
from tilewright.runtime.options import Options


def check_logged_int8_dense(folder, rng, target, template, config, device=None):
    options = Options(target, 2, device)
    record = {
        "format": 1,
        "outcome": "kept",
        "ratio": 0.5,
        "template": template,
        "config": config,
        "kernel": "x0: int8[29,37]; w1: int8[21,37]; dense(x0, w1, out_dtype=int32)",
        "shapes": [],
        "device": DeviceKey.of(options, plugins.installed().resolve(options)[1])._asdict(),
        "time": 1,
    }
    (folder / "log.jsonl").write_text(json.dumps(record) + "\n")
    data, weights = (rng.integers(-128, 128, (rows, 37), np.int8) for rows in (29, 21))
    x = tw.placeholder(data.shape, "int8")
    result = tw.ops.dense(x, tw.constant(weights), out_dtype="int32")
    kernel = tw.build([x], result, target, threads=2, device=device, records=folder / "log.jsonl")
    assert_close(kernel(data), data.astype("int32") @ weights.astype("int32").T)
