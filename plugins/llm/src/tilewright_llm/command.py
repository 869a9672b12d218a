"""`tilewright chat`."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import sys
from typing import TYPE_CHECKING, Any

import click

import tilewright as tw

if TYPE_CHECKING:
    from tilewright_llm.context import Context
    from tilewright_llm.text.reply import Reply

_HELP = "Type a message. Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves."
_WHEN_FULL = ". That message is dropped. /clear starts again, and --context sets the room."
_CONTROLS = {code: ascii(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
"""Escapes for the characters with which a reply could command the terminal."""


@click.command()
@click.argument("source")
@click.argument("prompt", required=False)
@click.option("--system", help="The system message.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@click.option("--bits", type=click.Choice([4, 8]), help="Quantise a Hugging Face checkpoint.")
@click.option("--context", "capacity", type=click.IntRange(1), help="The most tokens in the conversation.")
@click.option("--max-tokens", type=click.IntRange(0), help="The most tokens in a reply.")
@click.option("--temperature", type=click.FloatRange(0), help="0 always takes the likeliest token.")
@click.option("--top-k", type=click.IntRange(0), help="Choose among so many tokens. 0 is all.")
@click.option("--top-p", type=click.FloatRange(0, 1), help="Choose among the likeliest that add up to this.")
@click.option("--min-p", type=click.FloatRange(0, 1), help="Leave out tokens below this share of the likeliest.")
@click.option("--repetition-penalty", type=click.FloatRange(0, min_open=True), help="Over 1 discourages repeats.")
@click.option("--seed", type=click.IntRange(0), help="Makes the replies repeatable.")
@click.option("--stop", multiple=True, help="End a reply at this text. It may be given several times.")
@click.option("--target", default="cpu", show_default=True, help="What to compile for.")
@click.option("--device", help="Where to run, for targets that have a choice.")
@click.option("--threads", type=click.IntRange(1), help="The default is the physical cores.")
def chat(
    source: str,
    prompt: str | None,
    system: str | None,
    bits: int | None,
    capacity: int | None,
    target: str,
    device: str | None,
    threads: int | None,
    **options: Any,
) -> None:
    """Talk to a language model.

    SOURCE is a GGUF file, an ONNX folder, or a Hugging Face folder or name, such as
    HuggingFaceTB/SmolLM2-135M-Instruct. Each line of input, typed or piped, is a message. With a PROMPT it answers only
    that, with any piped input as part of it. Replies go to standard output, and all else to standard error.
    """
    from tilewright_llm.model import load

    if system is not None and options["raw"]:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    message = None if prompt is None else _with_piped_input(prompt)
    where = int(device) if device and device.isdecimal() else device
    model = load(source, target, threads=threads, bits=bits, device=where, progress=True, preload_tokenizer=True)
    if model.tokenizer.chat_template is None and not options["raw"]:
        raise tw.Error(f"{source}: it has no chat template, so it only continues text; add --raw")
    context = model.context(capacity, system=system)
    try:
        if message is not None:
            _answer(context, message, options)
        elif _is_typed():
            _converse(context, options)
        elif not _answer_lines(context, options):
            sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _is_typed() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _with_piped_input(prompt: str) -> str:
    piped = "" if sys.stdin is None or _is_typed() else sys.stdin.read().rstrip("\n")
    if not piped and not prompt:
        raise click.UsageError("PROMPT is empty, and nothing is piped in")
    return "\n\n".join(filter(None, (prompt, piped)))


def _converse(context: Context, options: dict[str, Any]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing and a history)
    _note(_HELP)
    while True:
        try:
            line = _read_line()
            if line == "/exit":
                return
            _obey(context, line, options)
        except EOFError:
            _note("")
            return
        except KeyboardInterrupt:
            _note("\nInterrupted. Ctrl-D or /exit leaves.")


def _read_line() -> str:
    if sys.stdout.isatty():
        return input("> ").strip()
    click.echo("> ", err=True, nl=False)
    return input().strip()


def _answer_lines(context: Context, options: dict[str, Any]) -> bool:
    """Answer piped input as it comes, and return whether all of it was answered."""
    lines = itertools.takewhile(lambda line: line != "/exit", map(str.strip, sys.stdin or ()))
    outcomes = [_obey(context, line, options) for line in lines if line]
    if not outcomes:
        _note("There was no message to answer. Give a PROMPT, pipe one in, or run this in a terminal.")
    return all(outcomes)


def _obey(context: Context, line: str, options: dict[str, Any]) -> bool:
    """Act on a line of a conversation, and return whether that worked. The conversation can go on either way."""
    from tilewright_llm.context import ContextFull

    try:
        if line == "/clear":
            context.rewind(0)
        elif line:
            _answer(context, line, options)
    except tw.Error as problem:
        advice = _WHEN_FULL if isinstance(problem, ContextFull) else ""
        click.echo(f"error: {str(problem).translate(_CONTROLS)}{advice}", err=True)
        return False
    return True


def _answer(context: Context, message: str, options: dict[str, Any]) -> None:
    """Print a reply, and its speed. If Ctrl-C cuts it short, the conversation keeps what has come."""
    reply = context.generate(message, **options)
    try:
        for piece in reply:
            click.echo(piece.translate(_CONTROLS) if sys.stdout.isatty() else piece, nl=False, color=True)
    finally:
        click.echo()
        if reply.tokens:
            _note(_summary(reply))


def _summary(reply: Reply) -> str:
    parts = [f"{len(reply.tokens)} token{'s' * (len(reply.tokens) != 1)}"]
    if not math.isnan(reply.tokens_per_second):
        parts[0] += f" at {reply.tokens_per_second:.1f} tokens/s"
    if reply.prompt_seconds:
        parts.append(f"prompt of {reply.prompt_tokens} at {reply.prompt_tokens / reply.prompt_seconds:.0f} tokens/s")
    if reply.finish_reason in (None, "length"):
        parts.append("stopped at --max-tokens" if reply.finish_reason else "unfinished")
    return f"[{'; '.join(parts)}]"


def _note(text: str) -> None:
    click.secho(text, err=True, dim=True)
