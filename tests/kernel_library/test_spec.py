"""Specs: how lists multiply out, what the variants are called, and how mistakes are reported."""

import dataclasses
import itertools
import re

import numpy as np
import pytest

import tilewright as tw
from kernel_programs import OPS, random_variant
from tilewright.tools.kernel_library import read_spec
from tilewright.tools.kernel_library.variant import KernelVariant

BASE = {"op": "conv2d", "window": 3}
TEXT = """# Für die Kamera
[[variant]]
op = "conv2d"
window = [3, [3, 1]]
activation = ["none", "relu"]
"""


def variants(**keys):
    return list(read_spec({"variant": [BASE | keys]}))


def test_lists_multiply_out_and_repeats_are_built_once():
    table = {"op": OPS[::2], "window": [1, 3, 5], "strides": [1, 2], "bias": [True, False]}
    table["tiles"] = [{}, {"rows": [2, 4], "vectors": [1, 2]}]
    assert len(read_spec({"variant": [table, table, BASE]})) == 2 * 3 * 2 * 2 * 5


@pytest.mark.parametrize(
    ("key", "value", "want"),
    [
        ("window", [3, 1], [(1, 1), (3, 3)]),
        ("window", [[3, 1]], [(3, 1)]),
        ("window", (3, 1), [(3, 1)]),
        ("window", [3, 3], [(3, 3)]),
        ("window", [np.int64(5), [1, 7]], [(1, 7), (5, 5)]),
        ("pads", [1, 1, 1, 1], [(1, 1, 1, 1)]),
        ("pads", [0, [0, 1, 2, 3]], [(0, 0, 0, 0), (0, 1, 2, 3)]),
        ("activation", ("relu", "none"), ["none", "relu"]),
    ],
)
def test_an_outer_list_is_always_of_choices(key, value, want):
    assert sorted(getattr(variant, key) for variant in variants(**{key: value})) == want


def test_names_are_readable():
    keys = {"op": "depthwise_deconv2d", "window": (3, 1), "strides": 2, "pads": (1, 11, 0, 2), "multiplier": 2}
    keys |= {"bias": True, "activation": "relu6", "dtype": "float16", "compute_dtype": "float64", "tiles": {"strip": 4}}
    assert variants()[0].name == "conv2d_float32_k3x3_s1x1_d1x1_t0l0b0r0"
    assert (
        variants(**keys)[0].name
        == "depthwise_deconv2d_float16_k3x1_s2x2_d1x1_t1l11b0r2_m2_bias_relu6_in_float64_strip4"
    )


def test_variants_that_differ_in_any_field_differ_in_name():
    """1 and 11 are the numbers that would read alike if they ran together."""
    pairs, dtypes = list(itertools.product((1, 11), repeat=2)), ["float16", "bfloat16"]
    options = {"op": OPS, "window": pairs, "strides": pairs, "dilations": pairs}
    options |= {"pads": list(itertools.product((1, 11), repeat=4)), "multiplier": [1, 11], "bias": [False, True]}
    options |= {"activation": ["none", "relu", "relu6"], "dtype": dtypes, "compute_dtype": dtypes}
    options |= {"tiles": list(itertools.product((0, 1, 11), repeat=3))}
    assert list(options) == [field.name for field in dataclasses.fields(KernelVariant)]
    first, named = KernelVariant(*(values[0] for values in options.values())), {}
    for keys in itertools.combinations(options, 3):
        for values in itertools.product(*map(options.get, keys)):
            variant = dataclasses.replace(first, **dict(zip(keys, values, strict=True)))
            assert named.setdefault(variant.name, variant) == variant


def test_a_name_can_be_read_back_into_its_variant(rng):
    form = (
        r"(\w+2d)_([a-z]+\d+)_k(\d+)x(\d+)_s(\d+)x(\d+)_d(\d+)x(\d+)_t(\d+)l(\d+)b(\d+)r(\d+)(?:_m(\d+))?(_bias)?"
        r"(?:_(relu6?|sigmoid))?(?:_in_([a-z]+\d+))?(?:_rows(\d+))?(?:_vectors(\d+))?(?:_strip(\d+))?"
    )
    for variant in read_spec({"variant": [random_variant(rng, op) for op in OPS * 100]}):
        op, dtype, *n, multiplier, bias, activation, exact, a, b, c = re.fullmatch(form, variant.name).groups()
        n, tiles = tuple(map(int, n)), tuple(int(size or 0) for size in (a, b, c))
        rest = int(multiplier or 1), bool(bias), activation or "none", dtype, exact or dtype, tiles
        assert KernelVariant(op, n[:2], n[2:4], n[4:6], n[6:], *rest) == variant


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dilation": 2}, "unknown key 'dilation'; did you mean 'dilations'?"),
        ({"kernel_shape": 2}, "unknown key 'kernel_shape'; use one of op, window"),
        ({3: 2}, "unknown key 3"),
        ({"activation": "ReLU"}, "key 'activation': unknown value 'ReLU'; did you mean 'relu'?"),
        ({"activation": [["relu"]]}, "key 'activation': unknown value ['relu']"),
        ({"dtype": "int8"}, "key 'dtype': unknown value 'int8'; use one of float32"),
        ({"window": True}, "key 'window': expected a whole number from 1 to 64, got True"),
        ({"window": 3.0}, "key 'window': expected a whole number from 1 to 64, got 3.0"),
        ({"window": "3x3"}, "key 'window': expected a whole number"),
        ({"window": 10**30}, "key 'window': expected a whole number"),
        ({"window": [[3, 3, 3]]}, "key 'window': expected one number or [height, width], got [3, 3, 3]"),
        ({"strides": 0}, "key 'strides': expected a whole number from 1"),
        ({"strides": []}, "key 'strides': an empty list makes no kernel"),
        ({"pads": -1}, "key 'pads': expected a whole number from 0"),
        ({"pads": [0, 0, 1, 1]}, "key 'pads': [0, 0, 1, 1] is a list of choices, and repeats one; write [[top, left"),
        ({"bias": 1}, "key 'bias': expected true or false, got 1"),
        ({"multiplier": 2}, "key 'multiplier': only depthwise kernels have one"),
        ({"tiles": 4}, "key 'tiles': expected a table"),
        ({"tiles": {"row": 4}}, "key 'tiles': unknown tile 'row'; did you mean 'rows'?"),
        ({"tiles": {"strip": 4}}, "key 'tiles': conv2d has no 'strip'; it takes 'rows' and 'vectors'"),
        ({"tiles": {"vectors": 11}}, "key 'tiles': knob 'vectors' of template"),
        ({key: [*range(1, 65)] for key in ["window", "strides", "dilations"]}, "64 'window' x 64 'strides' x 64 'dil"),
    ],
)
def test_a_mistake_names_the_variant_and_the_key(tmp_path, keys, message):
    with pytest.raises(tw.Error, match=re.escape(f"the spec: variant 2 (conv2d): {message}")):
        tw.export_kernels({"variant": [BASE, BASE | keys]}, tmp_path / "lib")
    assert not (tmp_path / "lib").exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "it lists no variants"),
        ({"variant": [3]}, "it lists no variants"),
        ({"variants": [BASE]}, "unknown key 'variants' at the top"),
        ({"variant": [{"window": 3}]}, "variant 1: key 'op' is missing"),
        ({"variant": [{"op": "conv"}]}, "variant 1: key 'op': unknown value 'conv'; did you mean 'conv2d'"),
        ({"variant": [BASE | {"pads": [*range(n, 2000, 2)]} for n in (0, 1)]}, "variant 2 (conv2d): with it there are"),
        ([BASE], "a spec is the path of a TOML file"),
        ("absent.toml", "absent.toml: No such file"),
    ],
)
def test_a_spec_of_the_wrong_form(spec, message):
    with pytest.raises(tw.Error, match=re.escape(message)):
        read_spec(spec)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spec_saved_on_windows(tmp_path, encoding):
    (path := tmp_path / "spec.toml").write_text(TEXT, encoding, newline="\r\n")
    assert list(read_spec(path)) == variants(window=[3, [3, 1]], activation=["none", "relu"])


def test_bad_toml_is_reported_with_its_line(tmp_path):
    (path := tmp_path / "spec.toml").write_text(TEXT.replace('"conv2d"', "conv2d"))
    with pytest.raises(tw.Error, match=r"spec\.toml: it is not valid TOML: .*line 3"):
        read_spec(path)
