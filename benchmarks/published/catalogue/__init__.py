"""The models, in one module for each field."""

import argparse

from published.catalogue import audio, documents, generation, speech, text, vision
from published.entry import Entry

ENTRIES = {
    entry.name: entry for field in (speech, audio, text, generation, documents, vision) for entry in field.ENTRIES
}


def named(name: str) -> Entry:
    """The entry that a command line names."""
    if name not in ENTRIES:
        raise argparse.ArgumentTypeError(f"there is no model '{name}'; the models are {', '.join(ENTRIES)}")
    return ENTRIES[name]
