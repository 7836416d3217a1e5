"""Check that a weights file is undamaged and belongs to the run in whose folder it lies.

The file's metadata holds its step, its run's identity and a SHA-256 of the whole file. Checking them needs no torch.
"""

import hashlib
import zipfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hrope.core.errors import HropeError
from hrope.runs.identity import folder_of_weights
from hrope.runs.manifest import MANIFEST_FILE, RESUME_FILE, read_manifest

BLANK_CHECKSUM = "0" * 64  # what stands in the checksum's place while the file is hashed


def with_checksum(content: bytes) -> bytes:
    """The bytes of a safetensors file, with their hash in place of the `BLANK_CHECKSUM` in its metadata."""
    return content.replace(BLANK_CHECKSUM.encode(), hashlib.sha256(content).hexdigest().encode(), 1)


def weights_metadata(path: Path) -> dict[str, str]:
    """Read the file's header alone. That shows a file of the wrong size, but no other damage."""
    try:
        with safe_open(path, "np") as file:
            metadata: dict[str, str] = file.metadata()
        int(metadata["step"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise _unusable(path, f"is missing or damaged ({error})") from error
    return metadata


def check_weights(path: Path) -> None:
    """Raise a HropeError unless the file holds what was saved, by the run whose folder it is in."""
    metadata, folder = weights_metadata(path), folder_of_weights(path)
    if "sha256" not in metadata:
        if _contradicts_checkpoint(path, int(metadata["step"]), folder / RESUME_FILE):
            raise _unusable(path, f"is damaged, or another run's: it differs from the {RESUME_FILE} of the same step")
        return
    with path.open("rb") as file:
        header = file.read(8)
        header += file.read(int.from_bytes(header, "little"))
        start = hashlib.sha256(header.replace(metadata["sha256"].encode(), BLANK_CHECKSUM.encode(), 1))
        if hashlib.file_digest(file, lambda: start).hexdigest() != metadata["sha256"]:
            raise _unusable(path, "is damaged (its checksum is wrong)")
    if "run" in metadata and (folder / MANIFEST_FILE).exists() and metadata["run"] != read_manifest(folder).identity:
        raise _unusable(path, f"holds the weights of another run, whose folder ends in {metadata['run']}")


def _contradicts_checkpoint(path: Path, step: int, checkpoint: Path) -> bool:
    """Weights of formats 1 and 2 have no checksum, but their resume.pt has a second copy, in a zip file that does."""
    import safetensors.torch
    import torch

    with suppress(Exception):  # a checkpoint that is absent or damaged itself says nothing about the weights
        state, ours = torch.load(checkpoint, "cpu", weights_only=True, mmap=True), safetensors.torch.load_file(path)
        copy = state.get("model", {})
        same = copy.keys() == ours.keys() and all(torch.equal(ours[name], copy[name]) for name in copy)
        with zipfile.ZipFile(checkpoint) as archive:
            return state["step"] == step and not same and archive.testzip() is None
    return False


def _unusable(path: Path, why: str) -> HropeError:
    return HropeError(
        f"{path} {why}. Restore it from a copy; for last.safetensors, running the training command again also does."
    )
