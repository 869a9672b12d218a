"""Feeding, rewinding and conversations, on compiled code."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peer_logits import STORED
from seeded_models import END, IDS, RECITED, STOPS, VOCABULARY

import tilewright as tw
from tilewright_llm import ContextFull, runner

WANT = dict(zip(STOPS, np.load(STORED)["transformers.llama"], strict=True))


def assert_after(length, logits):
    assert (logits.shape, logits.dtype) == ((VOCABULARY,), np.float32)
    np.testing.assert_allclose(logits, WANT[length], atol=2e-4)


@pytest.mark.parametrize("capacity", [None, 45])
def test_a_rewind_forgets_what_came_after(llama, capacity):
    context = llama.context(capacity)
    first = context.feed(IDS[:20])
    context.feed(IDS[::-1][:25].astype(np.uint16))
    context.rewind(20)
    assert_after(21, context.feed(IDS[20:21].tolist()))
    context.rewind(0)
    assert_after(45, context.feed(IDS))
    assert_after(20, first)
    assert context.tokens == IDS.tolist()


def test_a_long_prompt_is_fed_in_pieces(llama, monkeypatch):
    monkeypatch.setattr(runner, "PIECE", 11)
    assert_after(45, llama.context().feed(IDS))


def test_contexts_on_several_threads_do_not_disturb_each_other(llama):
    def converse(seed):
        context = llama.context()
        for _ in range(10):
            context.rewind(0)
            context.feed(np.full(seed + 1, seed))
            context.rewind(0)
            for start, stop in itertools.pairwise((0, *STOPS)):
                assert_after(stop, context.feed(IDS[start:stop]))
        return llama.generate("hello", seed=seed, max_tokens=20).read()

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(converse, range(4)))
    assert replies == [llama.generate("hello", seed=seed, max_tokens=20).read() for seed in range(4)]
    assert len(set(replies)) == 4


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, VOCABULARY], f"token {VOCABULARY} is out of range; the model's tokens are 0 to {VOCABULARY - 1}"),
        ([-1], "token -1 is out of range"),
        (np.array([2**63], np.uint64), "out of range"),
        ([], "1-D array of one integer or more"),
        ([[1]], "1-D array"),
        ([[1], [1, 2]], "1-D array"),
        ([1.0], "1-D array"),
        ("text", "1-D array"),
        (IDS, "the context is full: it has room for 45 tokens, and 65 are needed"),
    ],
)
def test_a_bad_feed_leaves_the_conversation_intact(llama, ids, message):
    context = llama.context(45)
    context.feed(IDS[:20])
    with pytest.raises(tw.Error, match=message):
        context.feed(ids)
    assert_after(45, context.feed(IDS[20:]))


@pytest.mark.parametrize("length", [-1, 21, 1.0, None, True])
def test_a_bad_rewind_is_refused(llama, length):
    context = llama.context()
    context.feed(IDS[:20])
    with pytest.raises(tw.Error, match="rewind takes a length from 0 to 20"):
        context.rewind(length)
    assert_after(21, context.feed(IDS[20:21]))


@pytest.mark.parametrize("capacity", [0, -1, 1.5, "8", True, 10**15, 10**30])
def test_a_bad_capacity_is_refused(llama, capacity):
    with pytest.raises(tw.Error, match=r"capacity|memory"):
        llama.context(capacity).feed([1])


def test_an_interrupt_between_two_pieces_leaves_the_conversation_intact(llama, monkeypatch):
    context = llama.context()
    context.feed(IDS[:20])
    inputs_for = runner.Runner._inputs_for

    def interrupting(self, ids, start, is_long):
        if start > 20:
            raise KeyboardInterrupt
        return inputs_for(self, ids, start, is_long)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "PIECE", 5)
        patch.setattr(runner.Runner, "_inputs_for", interrupting)
        with pytest.raises(KeyboardInterrupt):
            context.feed(IDS[:20])
    assert_after(45, context.feed(IDS[20:]))


def test_greedy_generation_takes_the_likeliest_tokens(llama):
    reply = llama.generate("in the", raw=True, temperature=0, max_tokens=12)
    reply.read()
    tokens = llama.tokenizer.encode("in the")
    for token in reply.tokens:
        assert token == llama.context().feed(tokens).argmax()
        tokens.append(token)
    assert (len(reply.tokens), reply.finish_reason) == (12, "length")


def test_text_comes_in_whole_characters(reciter):
    reply = reciter.generate("hi")
    assert list(reply) == list(RECITED)
    assert (reply.text, reply.tokens, reply.finish_reason) == (RECITED, [*RECITED.encode(), END], "end")
    assert reply.tokens_per_second > 0


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "🙂 o"}, "é中", "stop"),
        ({"stop": ["k!", " ok", "never"]}, "é中🙂", "stop"),
        ({"stop": "é"}, "", "stop"),
        ({"stop": ["中🙂?", "!!"]}, RECITED, "end"),
        ({"stop": "中x", "max_tokens": 5}, "é中", "length"),
        ({"max_tokens": 7}, "é中", "length"),
        ({"max_tokens": 0}, "", "length"),
    ],
)
def test_a_reply_ends_at_a_stop_string_or_at_its_limit(reciter, options, text, reason):
    reply = reciter.generate("hi", **options)
    assert ("".join(reply), reply.finish_reason) == (text, reason)


def test_a_later_turn_follows_the_earlier_ones_and_computes_only_what_is_new(reciter):
    context = reciter.context(system="Be brief.")
    context.generate("one").read()
    held = context.length
    second = context.generate("two")
    second.read()
    roles = ["system", "user", "assistant", "user", "assistant"]
    contents = ["Be brief.", "one", RECITED, "two", RECITED]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    prompt = reciter.tokenizer.encode(reciter.tokenizer.render(messages[:-1]))
    assert context.messages == messages
    assert context.tokens == prompt + second.tokens[:-1]
    assert second.prompt_tokens == len(prompt) - held
    context.rewind(held)
    assert context.messages == messages[:3]
    again = context.generate(messages[:-1])
    assert (again.read(), again.prompt_tokens, context.messages) == (RECITED, second.prompt_tokens, messages)
    context.rewind(0)
    assert context.messages == messages[:1]


def test_a_conversation_is_freed_without_the_cycle_collector(reciter):
    context = reciter.context()
    context.generate("one", stop="k").read()
    reference = weakref.ref(context)
    gc.disable()
    try:
        del context
        assert reference() is None
    finally:
        gc.enable()


def test_a_later_turn_gives_what_a_fresh_context_does(llama):
    context = llama.context(300)
    context.generate("one", seed=1, max_tokens=9).read()
    whole = [*context.messages, {"role": "user", "content": "two"}]
    options = {"temperature": 0, "max_tokens": 9}
    assert context.generate("two", **options).read() == llama.context(300).generate(whole, **options).read()


@pytest.mark.parametrize("length", [9, 50], ids=["in the reply", "in the prompt"])
def test_a_turn_that_does_not_fit_is_dropped(reciter, length):
    context = reciter.context(70)
    context.generate("one").read()
    before = context.tokens, context.messages
    with pytest.raises(ContextFull, match="room for 70 tokens"):
        context.generate("x" * length).read()
    assert (context.tokens, context.messages) == before
    assert context.generate("x", max_tokens=5).read() == "é中"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"temprature": 1}, "no option 'temprature'"),
        ("a", {"temperature": -1}, "temperature must be a number"),
        ("a", {"temperature": float("nan")}, "temperature must be a number"),
        ("a", {"top_p": 2}, "top_p must be a number from 0 to 1"),
        ("a", {"top_k": 1.5}, "top_k must be a whole number"),
        ("a", {"max_tokens": -1}, "max_tokens must be a whole number"),
        ("a", {"stop": [""]}, "none of them empty"),
        ("a", {"template_variables": 3}, "template_variables must be a dict"),
        ("\ud800", {}, "cannot be tokenised"),
        ("", {"raw": True}, "no tokens"),
        ([{"role": "user", "content": "a"}], {"raw": True}, "continues a string"),
        ([1, 2], {}, "a prompt must be a string, or a list of dicts"),
        ([], {}, "a prompt must be"),
        ([{"role": "robot", "content": "a"}], {}, "refuses these messages: no robots"),
    ],
)
def test_a_bad_request_is_refused_at_once(reciter, prompt, options, message):
    context = reciter.context()
    context.generate("one").read()
    before = context.tokens, context.messages
    with pytest.raises(tw.Error, match=message):
        context.generate(prompt, **options)
    assert (context.tokens, context.messages) == before
