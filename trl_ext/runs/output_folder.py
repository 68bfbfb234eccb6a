"""A run's folder. Nothing else replaces or deletes the weights or the report there.

Each change leaves the folder whole if the process is killed, and none puts older work in the place of newer.
"""

import itertools
import logging
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from transformers.trainer_utils import rotate_checkpoints

from trl_ext.data.documents import Documents
from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError
from trl_ext.evaluation.report import REPORT_FILE, read_report, store_report
from trl_ext.models.files import find_file
from trl_ext.options.run import CONFIG_FILE, RunOptions, read_stored
from trl_ext.runs.checkpoints import delete, flush, is_unfinished, list_checkpoints, step_of, supervised_stage

logger = logging.getLogger(__name__)

_MODEL_FOLDER = "model-at-step-"
_RUN_FILE, _RUN_VERSION = "run.json", 1
_DOCUMENTS_FILE = "trained_on.npy"
_DRAFT = ".draft"
_INDEX = "model.safetensors.index.json"
_RESULTS = (REPORT_FILE, _INDEX, "model*.safetensors", "adapter_model.safetensors")  # in the order that they go
_OF_A_MODEL = (*_RESULTS, "adapter_config.json", "critic.safetensors")
_BY_PRODUCTS = ("curves.png", "sentence_scores.jsonl", "predictions/*-step-*.jsonl", _RUN_FILE, _DOCUMENTS_FILE)


class OutputFolder:
    """Every rank has one, and only that of the saving rank writes."""

    def __init__(self, args: RunOptions) -> None:
        self._args, self._owner = args, uuid.uuid4().hex
        self._saved_to: set[Path] = set()
        self._resumed_at: int | None = None
        self._is_claimed = False

    @property
    def path(self) -> Path:
        return Path(self._args.output_dir)

    # Starting

    def check(self, checkpoint: Path | None, loaded_from: Iterable[str | None]) -> None:
        """Refuse a folder that this run may not take."""
        if self._holds(checkpoint):
            return
        if self._args.overwrite_output_dir:
            refuse_deleting_inputs(self.path, loaded_from)
        else:
            refuse_used_folder(self.path)

    def claim(self, checkpoint: Path | None, is_named: bool = False, keep: Collection[Path] = ()) -> None:
        """The first change to the folder. `is_named`: the user chose this very checkpoint, and not "the last"."""
        if not self._args.should_save:
            return
        self._is_claimed = True
        self._resumed_at = step = step_of(checkpoint) if checkpoint and self._holds(checkpoint) else None
        if step is None and self._args.overwrite_output_dir:
            delete([stage] if (stage := supervised_stage(self.path)) else [])
            clear_run(self.path, keep)
        later = [path for each, path in list_models(self.path).items() if step is None or each > step]
        later += [
            path for path in list_checkpoints(self.path) if step_of(path) > (step or 0) and not is_unfinished(path)
        ]
        delete([path for path in later if path.name == f"{_MODEL_FOLDER}0"])  # no work went into it
        _set_aside([path for path in later if path.exists()])
        if step is None and (self.path / CONFIG_FILE).exists():
            clear_run(self.path, keep)
        saved = _record(self.path).get("saved_at")
        self._note(saved_at=None if is_named and (saved or 0) > (step or 0) else saved)
        if not _matches(self.path, _RESULTS):  # else the options that are there go with that model
            self._args.save(self.path)

    def note_documents(self, documents: Documents) -> None:
        if self._args.should_save and len(documents):
            draft = self.path / f"{_DRAFT}.npy"
            np.save(draft, documents)
            draft.replace(self.path / _DOCUMENTS_FILE)

    def _holds(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.resolve().parent == self.path.resolve()

    def _note(self, saved_at: int | None) -> None:
        """Who runs here, and how far the run had come when it last saved its model."""
        write_json(self.path / _RUN_FILE, {"owner": self._owner, "saved_at": saved_at}, _RUN_VERSION)

    # Checkpoints and candidates

    def rotate_checkpoints(self, spared: Path | None) -> None:
        if self._args.should_save:
            delete(list(filter(is_unfinished, list_checkpoints(self.path))))
            rotate_checkpoints(str(self.path), self._args.save_total_limit, spared and str(spared), use_mtime=False)

    @contextmanager
    def adding_candidate(self, step: int) -> Iterator[Path]:
        """Gives the folder to save into. It gets its name once it is whole."""
        with self._drafting(self.path) as draft:
            yield draft
            if self._args.should_save and draft.exists():
                self.drop_candidates([step])
                flush(draft)
                draft.rename(self.path / f"{_MODEL_FOLDER}{step}")

    def drop_candidates(self, steps: Collection[int], spared: Collection[int] = ()) -> None:
        for step, path in list_models(self.path).items() if self._args.should_save else ():
            if step in steps and step in spared:
                _set_aside([path])
            elif step in steps:
                doomed = self.path / ".doomed"  # half of a folder must not keep its name
                shutil.rmtree(doomed, ignore_errors=True)
                shutil.rmtree(path.rename(doomed))

    # The model

    def require_own(self, folder: Path, steps: int) -> None:
        """Refuse to save over another run, or to put an untrained model in the place of any."""
        owner, found = _record(folder).get("owner"), _results(folder)
        is_own = owner == self._owner if owner else folder.resolve() in self._saved_to
        is_a_run = owner or folder.resolve() == self.path.resolve() or list_checkpoints(folder)
        is_a_run = is_a_run or _run_of(str(folder)) != str(folder)
        may_overwrite = self._args.overwrite_output_dir and folder.resolve() == self.path.resolve()
        if found and not is_own and (is_a_run or not (steps and self._is_claimed)) and not may_overwrite:
            raise UsageError(
                f"{folder} holds work of another run ({found[0].name}), which saving would replace. Save to another "
                "folder, or go on with that run through resume_from_checkpoint."
            )

    def require_latest(self, steps: int) -> None:
        """Refuse a report that could not be saved beside its model."""
        if self._args.should_save:
            self.require_own(self.path, steps)
        if self._holds_later_model(steps):
            raise UsageError(
                f"{self.path} holds a model of step {_record(self.path)['saved_at']}, and this run is at step {steps}. "
                "Train further; or, to go back, name the checkpoint in resume_from_checkpoint."
            )

    def _holds_later_model(self, steps: int) -> bool:
        return bool(_matches(self.path, _RESULTS)) and (_record(self.path).get("saved_at") or 0) > steps

    @contextmanager
    def replacing_model(
        self, folder: Path, step: int, steps: int, report: dict[str, Any] | None, has_ended: bool
    ) -> Iterator[Path]:
        """Gives the folder to save into. The weights are those of `step`, in a run that has taken `steps`."""
        if self._args.should_save:
            self.require_own(folder, steps)
        with self._drafting(folder) as draft:
            yield draft
            if not (self._args.should_save and draft.exists()):
                return
            is_own, saved_at = _record(folder).get("owner") == self._owner, _record(folder).get("saved_at")
            # A resumed run that has neither gone on nor ended has nothing to add, and has not chosen its model.
            is_idle = saved_at == self._resumed_at == steps and not has_ended and _matches(folder, _RESULTS)
            if is_own and (is_idle or self._holds_later_model(steps)):
                logger.warning("%s keeps its model of step %d, since this run has come no further.", folder, saved_at)
                return
            report = report or (self._standing_report(saved_at, step, steps) if is_own else None)
            is_anothers = (folder / REPORT_FILE).exists() and folder.resolve() not in self._saved_to
            if _matches(folder, _RESULTS) and (saved_at is None if is_own else is_anothers):  # it may be later
                replaced = [folder / path.name for path in draft.iterdir() if (folder / path.name).exists()]
                _set_aside(list(dict.fromkeys(_matches(folder, _OF_A_MODEL) + replaced)))
            if is_own:
                self._note(saved_at=steps)
            if report:
                store_report(draft, report)
            flush(draft)
            _move_in(draft, folder)
            self._saved_to.add(folder.resolve())

    def _standing_report(self, saved_at: int | None, step: int, steps: int) -> dict[str, Any] | None:
        """A finished job that is started again saves the same weights, and their report still holds."""
        if saved_at == self._resumed_at == steps and (self.path / REPORT_FILE).exists():
            report = read_report(self.path / REPORT_FILE)
            return report if (report.get("best_step"), report.get("steps")) == (step, steps) else None
        return None

    @contextmanager
    def _drafting(self, folder: Path) -> Iterator[Path]:
        draft = folder / _DRAFT
        if self._args.should_save:
            shutil.rmtree(draft, ignore_errors=True)
        try:
            yield draft
        finally:
            if self._args.should_save:
                shutil.rmtree(draft, ignore_errors=True)


def _set_aside(paths: list[Path]) -> None:
    """They are all in one folder."""
    if paths:
        folders = (paths[0].with_name(f"superseded-{number}") for number in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        aside.mkdir()
        for path in paths:
            path.rename(aside / path.name)
        logger.warning("What this run would replace was moved to %s: %s.", aside, ", ".join(p.name for p in paths))


def _move_in(draft: Path, folder: Path) -> None:
    """The old report goes first and the new one comes last, so that a report is never beside other weights.

    Likewise the index of a model in several files, so that a mix of old and new ones cannot be loaded.
    """
    names = sorted((path.name for path in draft.iterdir()), key=lambda name: (name == REPORT_FILE, name == _INDEX))
    delete(_matches(folder, (REPORT_FILE, _INDEX)))
    delete([path for path in _matches(folder, _OF_A_MODEL) if path.name not in names])
    for name in names:
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        (draft / name).replace(folder / name)


def refuse_used_folder(run: Path) -> None:
    if found := _results(run):
        raise UsageError(
            f"{run} already holds a run ({found[0].name}). Pass another output_dir, "
            "resume_from_checkpoint to go on with it, or overwrite_output_dir to delete it.",
            option="output_dir",
        )


def refuse_deleting_inputs(run: Path, inputs: Iterable[str | None]) -> None:
    doomed = [folder.resolve() for folder in (run, *list_models(run).values(), *list_checkpoints(run))]
    stage = supervised_stage(run)
    for name in filter(None, inputs):
        if Path(name).resolve() in doomed or (stage and Path(name).resolve().is_relative_to(stage.resolve())):
            raise UsageError(
                f"overwrite_output_dir would delete {name}, which this run starts from. Pass another output_dir.",
                option="output_dir",
            )


def clear_run(run: Path, keep: Collection[Path] = ()) -> None:
    """Delete what an earlier run wrote, and nothing else."""
    found = [*_matches(run, _OF_A_MODEL + _BY_PRODUCTS), *list_checkpoints(run), *list_models(run).values()]
    delete([path for path in found if path not in keep])


# Reading


def list_models(run: Path) -> dict[int, Path]:
    """The candidates' weights, by step."""
    steps = {path.name.removeprefix(_MODEL_FOLDER): path for path in run.glob(f"{_MODEL_FOLDER}*")}
    return {int(step): path for step, path in steps.items() if step.isdecimal()}


def _results(run: Path) -> list[Path]:
    return _matches(run, _RESULTS) + [folder for folder in list_checkpoints(run) if not is_unfinished(folder)]


def _matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _record(run: Path) -> dict[str, Any]:
    return read_json(run / _RUN_FILE, _RUN_VERSION) if (run / _RUN_FILE).exists() else {}


def _run_of(model: str) -> str:
    """The run's own folder, for a checkpoint or a candidate in it."""
    is_inside = Path(model).is_dir() and Path(model).name.startswith(("checkpoint-", _MODEL_FOLDER))
    return str(Path(model).parent) if is_inside else model


def trained_documents(model: str) -> Documents:
    """Those that a model's run trained on, as far as its folder tells."""
    path = Path(_run_of(model), _DOCUMENTS_FILE)
    return np.load(path) if path.is_file() else np.array([], dtype=np.int64)


def report_of(model: str, revision: str | None = None) -> dict[str, Any]:
    """A model's own report. Any other model of a run gets the run's settings, and none of its scores."""
    path = find_file(run := _run_of(model), REPORT_FILE, revision)
    report = read_report(path) if path else {}
    if report and run == model:
        return report
    settings: dict[str, Any] = {key: report[key] for key in ("config", "versions", "local_names") if key in report}
    if (config := find_file(model, CONFIG_FILE, revision)) and (columns := read_stored(config.parent).get("columns")):
        settings["config"] = settings.get("config", {}) | columns
    return settings


def comes_from_a_run(model: str, revision: str | None = None) -> bool:
    return bool(model and find_file(model, CONFIG_FILE, revision))
