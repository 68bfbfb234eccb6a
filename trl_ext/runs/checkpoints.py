"""Checkpoint folders: sealed when whole, found again, and never overwritten unasked.

A save first writes a manifest with no file list, and last replaces it with one that lists every file, with its size
and a checksum of its ends.
"""

import itertools
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError
from trl_ext.options.run import CONFIG_FILE

logger = logging.getLogger(__name__)

MANIFEST_FILE = "checkpoint.json"
MODEL_FOLDER = "model-at-step-"
"""With a step after it: weights alone, which a recipe may yet hand back."""
_MANIFEST_VERSION = 1
_END_BYTES = 4096
_SEALED: dict[str, Any] = {"files": dict, "world_size": int, "sharding": str | None, "wandb_id": str | None}
_RESULTS = ("report.json", "model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_BY_PRODUCTS = (
    "adapter_config.json",
    "critic.safetensors",
    "curves.png",
    "sentence_scores.jsonl",
    "predictions/*-step-*.jsonl",
)


def begin(folder: Path) -> None:
    """Mark a checkpoint unfinished, and empty it of what an earlier attempt left."""
    write_json(folder / MANIFEST_FILE, {"files": None}, _MANIFEST_VERSION)
    _delete([path for path in folder.iterdir() if path.name != MANIFEST_FILE])


def seal(folder: Path, facts: dict[str, Any]) -> None:
    """Flush a checkpoint to disk, and mark it whole."""
    sizes = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != MANIFEST_FILE:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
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
    return sorted(folders, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def list_models(run: Path) -> dict[int, Path]:
    steps = {path.name.removeprefix(MODEL_FOLDER): path for path in run.glob(f"{MODEL_FOLDER}*")}
    return {int(step): path for step, path in steps.items() if step.isdecimal()}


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
            "resume_from_checkpoint and pass another output_dir."
        )
    if keyword == "auto" or (run == output_dir and (run / CONFIG_FILE).exists() and not _results(run)):
        logger.warning("%s has no whole checkpoint yet, so the run starts from the beginning.", run)
        return None
    raise UsageError(
        f"resume_from_checkpoint: {run} holds no whole checkpoint. Check the path, or leave the option out."
    )


def refuse_used_folder(output_dir: Path) -> None:
    if found := _results(output_dir):
        raise UsageError(
            f"{output_dir} already holds a run ({found[0].name}). Pass another output_dir, "
            "resume_from_checkpoint to go on with it, or overwrite_output_dir to delete it."
        )


def refuse_deleting_inputs(output_dir: Path, inputs: Iterable[str | None]) -> None:
    folders = [output_dir, *list_models(output_dir).values(), *list_checkpoints(output_dir)]
    doomed = [folder.resolve() for folder in folders]
    for name in filter(None, inputs):
        if Path(name).resolve() in doomed:
            raise UsageError(
                f"overwrite_output_dir would delete {name}, which this run starts from. Pass another output_dir."
            )


def clear_run(output_dir: Path, keep: Collection[Path]) -> None:
    """Delete what an earlier run wrote, and nothing else."""
    found = [*list_checkpoints(output_dir), *list_models(output_dir).values()]
    found += _matches(output_dir, _RESULTS + _BY_PRODUCTS)
    _delete([path for path in found if path not in keep])


def set_later_ones_aside(checkpoint: Path) -> None:
    """A run that goes on from an earlier checkpoint must neither overwrite the later ones nor be mixed up with them."""
    run = checkpoint.parent
    folders = list_checkpoints(run)
    after = folders[folders.index(checkpoint) + 1 :] if checkpoint in folders else []
    later = [folder for folder in after if not is_unfinished(folder)]
    if later:
        aside = next(path for number in itertools.count(1) if not (path := run / f"superseded-{number}").exists())
        aside.mkdir()
        for folder in later:
            folder.rename(aside / folder.name)
        logger.warning("The checkpoints after %s were moved to %s.", checkpoint.name, aside)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _results(run: Path) -> list[Path]:
    return _matches(run, _RESULTS) + [folder for folder in list_checkpoints(run) if not is_unfinished(folder)]


def _matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]
