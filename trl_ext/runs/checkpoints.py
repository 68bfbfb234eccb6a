"""Checkpoint folders: sealed when whole, found again, and never overwritten unasked.

A save first writes a manifest with no file list, and last replaces it with one that lists every file, with its size
and a checksum of its ends.
"""

import json
import logging
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError
from trl_ext.models.files import follow_umask
from trl_ext.options.run import CONFIG_FILE, read_options, read_stored

logger = logging.getLogger(__name__)

MANIFEST_FILE = "checkpoint.json"
SUPERVISED_FOLDER = "supervised"
_MANIFEST_VERSION = 1
# What a run of an earlier release did, which has not stored these options.
_BEFORE_THEY_EXISTED = {"sft_steps": 0, "word_credit": 0.0, "sentence_gamma": 1.0, "critic_uses_group": False}
_END_BYTES = 4096
_SEALED: dict[str, Any] = {"files": dict, "world_size": int, "sharding": str | None, "wandb_id": str | None}


def begin(folder: Path) -> None:
    """Mark a checkpoint unfinished, and empty it of what an earlier attempt left."""
    write_json(folder / MANIFEST_FILE, {"files": None}, _MANIFEST_VERSION)
    delete([path for path in folder.iterdir() if path.name != MANIFEST_FILE])


def delete(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def flush(folder: Path) -> list[Path]:
    """Put a folder's files on the disk, readable as the umask says, and list them."""
    follow_umask(folder)
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    for path in files:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    return files


def seal(folder: Path, facts: dict[str, Any]) -> None:
    """Flush a checkpoint to disk, and mark it whole."""
    files = (path for path in flush(folder) if path.name != MANIFEST_FILE)
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    ends = {name: zlib.crc32(b"".join(_ends(folder / name))) for name in sizes}
    write_json(folder / MANIFEST_FILE, {**facts, "files": sizes, "ends": ends}, _MANIFEST_VERSION)


def _ends(path: Path) -> tuple[bytes, bytes]:
    with path.open("rb") as file:
        head = file.read(_END_BYTES)
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        return head, file.read(_END_BYTES)


def read_manifest(folder: Path) -> dict[str, Any]:
    return read_json(folder / MANIFEST_FILE, _MANIFEST_VERSION)


def _is_damaged(folder: Path) -> bool:
    """Whether the manifest is none that any release wrote. One of a later format is refused when it is read."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError):
        return True
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int) or version < 1:
        return True
    if version > _MANIFEST_VERSION or manifest.get("files", {}) is None:
        return False
    has_fields = all(name in manifest and isinstance(manifest[name], kind) for name, kind in _SEALED.items())
    return not (has_fields and CONFIG_FILE in manifest["files"] and isinstance(manifest.get("ends", {}), dict))


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first, whole or not."""
    folders = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=step_of)


def step_of(checkpoint: Path) -> int:
    number = checkpoint.name.removeprefix("checkpoint-")
    return int(
        number if number.isdecimal() else json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())["global_step"]
    )


def is_unfinished(folder: Path) -> bool:
    """Whether a save began here and never ended."""
    if (folder / MANIFEST_FILE).exists():
        return not _is_damaged(folder) and read_manifest(folder)["files"] is None
    return folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir())


def find_flaw(folder: Path) -> str | None:
    """Why a checkpoint cannot be resumed, or None."""
    if is_unfinished(folder):
        return "its save did not finish"
    if not (folder / MANIFEST_FILE).exists():
        return f"it has no {MANIFEST_FILE}"
    if _is_damaged(folder):
        return f"its {MANIFEST_FILE} is damaged"
    manifest = read_manifest(folder)
    for name, size in manifest["files"].items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if (folder / name).stat().st_size != size:
            return f"{name} is not the size that was saved"
        try:
            head, tail = _ends(folder / name)
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        checksum = manifest.get("ends", {}).get(name)
        if checksum is None and head and not any(head):  # an older manifest has no checksums
            return f"{name} is filled with zeros"
        if checksum is not None and checksum != zlib.crc32(head + tail):
            return f"{name} does not hold what was saved"
    return None


def resolve_resume(request: str | Path | bool | None, output_dir: Path) -> Path | None:
    """The checkpoint that `resume_from_checkpoint` means, or None to start from the beginning."""
    keyword = str(request).lower()
    if keyword in ("none", "false"):
        return None
    run = output_dir if keyword in ("true", "auto") else Path(str(request)).expanduser()
    if (run / MANIFEST_FILE).exists() or (run.name.startswith("checkpoint-") and run.is_dir()):
        flaw = find_flaw(run)
        if flaw:
            raise UsageError(f"{run} cannot be resumed: {flaw}. Pass its parent folder to take the last whole one.")
        return run
    for folder in reversed(list_checkpoints(run)):
        flaw = find_flaw(folder)
        if not flaw:
            return folder
        logger.warning("Passing over %s: %s.", folder, flaw)
    if not all(map(is_unfinished, list_checkpoints(run))):
        raise UsageError(
            f"Every checkpoint in {run} is damaged. Restore one from a copy; or, to start again, leave out "
            "resume_from_checkpoint and pass another output_dir.",
            option="resume_from_checkpoint",
        )
    if keyword == "auto" or (run == output_dir and (run / CONFIG_FILE).exists()):  # a finished one is refused later
        if not supervised_stage(run):  # which goes on from checkpoints of its own
            logger.warning("%s has no whole checkpoint yet, so the run starts from the beginning.", run)
        return None
    raise UsageError(
        f"resume_from_checkpoint: {run} holds no whole checkpoint. Check the path, or leave the option out.",
        option="resume_from_checkpoint",
    )


def supervised_stage(run: Path) -> Path | None:
    """The folder of a run's own supervised stage, if it has begun one."""
    is_there = (run / SUPERVISED_FOLDER).is_dir() and (run / CONFIG_FILE).exists()
    return run / SUPERVISED_FOLDER if is_there and read_options(run).get("sft_steps") else None


def is_named(request: str | Path | bool | None, checkpoint: Path | None) -> bool:
    """Whether the user asked for this very checkpoint, and not for the last of a run."""
    return checkpoint == Path(str(request)).expanduser()


def began_with(request: str | Path | bool | None, output_dir: Path) -> dict[str, Any]:
    """The options of the run that `request` goes on with, if any. `resolve_resume` says what is wrong with it."""
    keyword = str(request).lower()
    run = output_dir if keyword in ("true", "auto") else Path(str(request)).expanduser()
    whole = (each for each in reversed(list_checkpoints(run) or [run]) if not find_flaw(each))
    if keyword in ("none", "false") or not (checkpoint := next(whole, None)):
        return {}
    options = _BEFORE_THEY_EXISTED | read_options(checkpoint)
    options |= {"held_in": read_stored(checkpoint).get("data", {}).get("dtype")}
    if rollout := options.get("generation_batch_size"):  # it is stored in the place of this
        batch = options["per_device_train_batch_size"] * read_manifest(checkpoint)["world_size"]
        options["steps_per_generation"] = rollout // batch
    return options
