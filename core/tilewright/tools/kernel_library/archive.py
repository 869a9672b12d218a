"""A static library of one object file, in the `ar` format that ELF linkers read."""

import struct
from collections.abc import Sequence

_MAGIC = b"!<arch>\n"


def archive(code: bytes, symbols: Sequence[str]) -> bytes:
    """The bytes of the library. Its index comes first, and gives each symbol the offset of the one object file."""

    def index(offset: int) -> bytes:
        offsets = struct.pack(f">{len(symbols) + 1}I", len(symbols), *[offset] * len(symbols))
        names = "".join(f"{symbol}\0" for symbol in symbols).encode()
        return _member("/", offsets + names + b"\0" * (len(names) % 2))

    return _MAGIC + index(len(_MAGIC + index(0))) + _member("kernels.o/", code)


def _member(name: str, data: bytes) -> bytes:
    """One member of an archive. It has no date or owner, so that one spec always gives the same bytes."""
    return f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode() + data + b"\n" * (len(data) % 2)
