"""The runs that the page knows: those in one folder, and those that it started elsewhere."""

import itertools
from pathlib import Path

from trl_ext.data.stored import read_json, write_json
from trl_ext.errors import UsageError
from trl_ext.webui.monitor.run import Run

_INDEX_VERSION = 1


class Library:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"--runs_dir {folder} is a file. Pass a folder.")
        self._folder, self._index = folder, folder / "elsewhere.json"

    def all(self) -> dict[str, Run]:
        """By name, the newest first. A run elsewhere goes by its whole path."""
        runs = [*map(Run, self._folder.glob("*")), *(Run(Path(path), path) for path in self._elsewhere())]
        return {run.name: run for run in sorted(runs, key=lambda run: -(run.began or 0)) if run.began}

    def get(self, name: str) -> Run:
        """A name from the page is looked up, and never opened as a path."""
        if (run := self.all().get(name)) is None:
            raise UsageError(f'No such run: "{name}". Choose one from the list.')
        return run

    def add(self, run: Run) -> str:
        """Returns the name that it will have."""
        folder = run.folder.resolve()
        if folder.parent == self._folder.resolve():
            return folder.name
        write_json(self._index, {"folders": sorted({*self._elsewhere(), str(folder)})}, _INDEX_VERSION)
        return str(folder)

    def unused_folder(self, recipe: str) -> Path:
        return next(path for number in itertools.count(1) if not (path := self._folder / f"{recipe}-{number}").exists())

    def _elsewhere(self) -> list[str]:
        return list(read_json(self._index, _INDEX_VERSION)["folders"]) if self._index.exists() else []
