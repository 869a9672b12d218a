"""`tilewright chat`."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import TYPE_CHECKING, Any

import click

import tilewright as tw

if TYPE_CHECKING:
    from tilewright_llm.context import Context
    from tilewright_llm.text.reply import Reply

_HELP = "Type a message. Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves."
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
    HuggingFaceTB/SmolLM2-135M-Instruct. With a PROMPT or with piped input, it answers once. Both together are one
    message. Replies go to standard output, and all else to standard error.
    """
    from tilewright_llm.model import load

    if system is not None and options["raw"]:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    message = _single_message(prompt)
    where = int(device) if device and device.isdecimal() else device
    model = load(source, target, threads=threads, bits=bits, device=where, progress=True)
    if model.tokenizer.chat_template is None and not options["raw"]:
        raise tw.Error(f"{source}: it has no chat template, so it only continues text; add --raw")
    conversation = _Conversation(model.context(capacity), system, options)
    if message is None:
        _converse(conversation)
    elif not conversation.answer(message):
        sys.exit(130)


def _single_message(prompt: str | None) -> str | None:
    """Return the message to answer once, or None if the user is at a terminal and gave none."""
    if sys.stdin is None or sys.stdin.isatty():
        return prompt
    piped = sys.stdin.buffer.read().decode(errors="replace").rstrip("\n")
    if not piped and not prompt:
        raise click.UsageError("there is nothing to answer; give a PROMPT, pipe one in, or run it in a terminal")
    return "\n\n".join(filter(None, (prompt, piped)))


def _converse(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` line editing and a history)
    _note(_HELP)
    while True:
        try:
            line = _read_line()
            if line == "/exit":
                return
            if line == "/clear":
                conversation.clear()
            elif line:
                conversation.answer(line)
        except EOFError:
            _note("")
            return
        except KeyboardInterrupt:
            _note("\nCtrl-D or /exit leaves.")
        except tw.Error as problem:
            _note(f"error: {str(problem).translate(_CONTROLS)}. /clear starts again.")


def _read_line() -> str:
    if sys.stdout.isatty():
        return input("> ").strip()
    click.echo("> ", err=True, nl=False)
    return input().strip()


class _Conversation:
    def __init__(self, context: Context, system: str | None, options: dict[str, Any]) -> None:
        self._context = context
        self._options = options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._opening

    def clear(self) -> None:
        self._messages = self._opening

    def answer(self, text: str) -> bool:
        """Print a reply, and return whether it ran to its end. A turn is kept only if some of its reply came."""
        messages = [*self._messages, {"role": "user", "content": text}]
        reply = self._context.generate(text if self._options["raw"] else messages, **self._options)
        try:
            for piece in reply:
                click.echo(piece.translate(_CONTROLS) if sys.stdout.isatty() else piece, nl=False, color=True)
        except KeyboardInterrupt:
            pass
        finally:
            click.echo()
            if reply.text or reply.finish_reason:
                self._messages = [*messages, {"role": "assistant", "content": reply.text}]
        _note(_summary(reply))
        return reply.finish_reason is not None


def _summary(reply: Reply) -> str:
    parts = [f"{len(reply.tokens)} token{'s' * (len(reply.tokens) != 1)}"]
    if not math.isnan(reply.tokens_per_second):
        parts[0] += f" at {reply.tokens_per_second:.1f} tokens/s"
    if reply.prompt_seconds:
        parts.append(f"prompt of {reply.prompt_tokens} at {reply.prompt_tokens / reply.prompt_seconds:.0f} tokens/s")
    if reply.finish_reason in (None, "length"):
        parts.append("stopped at --max-tokens" if reply.finish_reason else "interrupted")
    return f"[{'; '.join(parts)}]"


def _note(text: str) -> None:
    click.secho(text, err=True, dim=True)
