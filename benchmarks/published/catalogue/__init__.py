"""The models, in one module for each field."""

import argparse

from published.catalogue import audio, documents, generation, speech, text, vision
from published.entry import Entry

_LISTED = [*speech.ENTRIES, *audio.ENTRIES, *text.ENTRIES, *generation.ENTRIES, *documents.ENTRIES, *vision.ENTRIES]
ENTRIES = {entry.name: entry for entry in _LISTED}


def named(name: str) -> Entry:
    """The entry that a command line names."""
    if name not in ENTRIES:
        raise argparse.ArgumentTypeError(f"there is no model '{name}'; the models are {', '.join(ENTRIES)}")
    return ENTRIES[name]
