"""What a schedule tells a rule, and the members that docs/computes.md promises."""

import json
import re

import tilewright as tw
from support import ROOT

X = tw.placeholder((4, 6), name="x")


def chain():
    doubled, k = tw.compute(X.shape, lambda i, j: X[i, j] * 2, name="doubled"), tw.reduce_axis(6)
    return tw.Schedule(tw.compute((4,), lambda i: tw.sum(doubled[i, k], over=k), name="total"))


def test_producers_and_consumers_follow_the_rewrites():
    s = chain()
    assert (s.producers("total"), s.consumers("total")) == ([s.block("doubled")], [])
    copy = s.cache_read("total", "doubled")
    assert s.producers("total") == s.consumers("doubled") == [copy]


def test_a_trace_is_json_even_if_an_order_is_a_range():
    s, again = chain(), chain()
    s.transform_layout("doubled", range(1, -1, -1))
    again.replay(json.loads(json.dumps(s.trace)))
    assert "stored as [i1, i0]" in str(again)


def test_every_documented_member_exists():
    s = chain()
    samples = [X.dtype, X, tw.dim("n"), X[0, 0], tw.Steps(), s, s.loops("total")[0], s.output]
    section = (ROOT / "docs/computes.md").read_text().partition("## Members")[2]
    documented = dict(re.findall(r"^\| `tw\.(\w+)` \| (.*?) \|", section, re.MULTILINE))
    assert list(documented) == [type(sample).__name__ for sample in samples]
    for sample, members in zip(samples, documented.values(), strict=True):
        assert [name for name in re.findall(r"\w+", members) if not hasattr(sample, name)] == []
