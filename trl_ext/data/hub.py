"""The splits of a data set on the Hub, or of a folder that is laid out like one."""

from collections.abc import Collection
from pathlib import Path
from unittest.mock import patch

from datasets import Dataset, DownloadManager, concatenate_datasets, load_dataset_builder, load_from_disk
from datasets import config as datasets_config
from datasets.exceptions import DatasetsError

from trl_ext.data.files import checked_table, read_table
from trl_ext.errors import UsageError


class NamedDataset:
    """Its splits come as `read_table` would give them."""

    def __init__(self, name: str, config: str | None, expected: Collection[str], numbers: Collection[str] = ()) -> None:
        if Path(name).is_file():
            raise UsageError(
                f"--dataset_name {name} is a file. Pass it as --train_file or --eval_file.", option="dataset_name"
            )
        self._name, self._expected, self._numbers = name, expected, numbers
        try:
            self._splits = self._load(config)
        except UsageError:
            raise
        except (OSError, RuntimeError, ValueError, DatasetsError) as error:
            cause = str(error.__cause__ or error).rstrip(".")
            raise UsageError(
                f'The data set "{name}" cannot be loaded: {cause}. Check --dataset_name.', option="dataset_name"
            ) from error

    def __contains__(self, split: str) -> bool:
        return split in self._splits

    def split(self, name: str, way_out: str) -> tuple[Dataset, str]:
        """The rows, and what a message calls them."""
        if name not in self:
            raise UsageError(f'{self._name} has no split "{name}" (it has: {", ".join(self._splits)}). {way_out}')
        source = f"{self._name} ({name})"
        return checked_table(self._splits[name], self._expected, source), source

    def _load(self, config: str | None) -> dict[str, Dataset]:
        folder = Path(self._name).expanduser()
        if config is None and (folder / "dataset_dict.json").exists():
            return dict(load_from_disk(str(folder)))
        if config is None and (folder / "state.json").exists():
            return {"train": read_table(folder)}
        with patch.object(datasets_config, "USE_PARQUET_EXPORT", False):  # else the Hub's guesses pass for declared
            builder = load_dataset_builder(str(folder) if folder.is_dir() else self._name, config)
        # With no declared types, datasets would guess them, and read `007` as 7 and `2024-03-01` as a time.
        is_untyped = builder.name in ("csv", "json") and builder.info.features is None
        if is_untyped and not getattr(builder.config, "field", None):
            splits = builder.config.data_files.items()
            return {str(split): self._read_files(files, f".{builder.name}") for split, files in splits}
        builder.download_and_prepare()
        return dict(builder.as_dataset())

    def _read_files(self, files: list[str], ending: str) -> Dataset:
        downloads = DownloadManager()
        paths = downloads.iter_files(downloads.download_and_extract(list(files)))
        return concatenate_datasets(
            [read_table(path, self._expected, number_columns=self._numbers, ending=ending) for path in paths]
        )
