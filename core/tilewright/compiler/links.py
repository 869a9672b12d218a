"""Where a model's external weights may lie.

A model names its own files of weights, and can give their bytes back as an output. It may come in an archive, along
with links of its own. So weights must really lie in the model's folder, or else where a download cache has put them.
"""

import os
import re
from pathlib import Path

_MOST_LINKS = 40


def resolve_weights(model: Path, location: str) -> Path | None:
    """The real path of a file that a model names, or None if it may not read that. `model.parent` is a real path."""
    if "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
        return None
    weights = Path(os.path.realpath(model.parent / location))
    if weights.is_relative_to(model.parent):
        return weights
    steps = _link_steps(model)
    if _is_stored_with(weights, location, steps[-1].parent, model.parent):
        return weights
    return weights if any(_is_hub_blob(weights, step.parent, location) for step in steps) else None


def _is_stored_with(weights: Path, location: str, store: Path, folder: Path) -> bool:
    """Whether the weights are beside the file that the model links to, or at their own location from there.

    A store above the model's folder does not count. An archive can leave a file where it is unpacked, among the user's
    own files, and link to it from below.
    """
    return not folder.is_relative_to(store) and (weights.parent == store or weights == store / location)


def _is_hub_blob(weights: Path, folder: Path, location: str) -> bool:
    """Whether `folder` is in a snapshot in Hugging Face's cache, and the weights are a blob of the same repository.

        CACHE/models--OWNER--NAME/snapshots/REVISION/.../LOCATION
        -> CACHE/models--OWNER--NAME/blobs/DIGEST
        -> CACHE/blobs/XX/DIGEST, if repositories share it

    Both folders of blobs follow from where the snapshot really is, so no link can move them.
    """
    steps = _link_steps(folder / location)
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and "--" in repository.name:
            blobs = repository / "blobs"
            is_shared = weights.parent.parent == repository.parent / "blobs"
            is_blob = weights.parent == blobs or (is_shared and re.fullmatch("[0-9a-f]{2}", weights.parent.name))
            if is_blob and steps[-1] == weights and any(step.parent == blobs for step in steps):
                return True
    return False


def _link_steps(path: Path) -> list[Path]:
    """The path, and then each path that its symbolic links lead to. Each one is given in its real folder."""
    steps = []
    for _ in range(_MOST_LINKS):
        steps.append(Path(os.path.realpath(path.parent), path.name))
        try:
            path = steps[-1].parent / os.readlink(steps[-1])
        except OSError:
            break
    return steps
