"""Rank the candidates of each row of a file with a trained slate ranker, and write one line of JSON for each."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch

from trl_ext.data.files import FILE_FORMS
from trl_ext.data.output import new_file, write_jsonl
from trl_ext.errors import UsageError, require_flags, warn_once
from trl_ext.options.fields import check_options, option
from trl_ext.runs.output_folder import report_of
from trl_ext.scripts.parsing import parse_options
from trl_ext.slateq.logs.cells import CellError, Row, Rows, parse_columns
from trl_ext.slateq.logs.reading import check_widths, logs_of, open_tables
from trl_ext.slateq.logs.records import Catalogue, drop_repeats, read_inputs
from trl_ext.slateq.model.observations import to_observation
from trl_ext.slateq.model.ranker import Ranker, replies_of
from trl_ext.slateq.slates import METHODS

_OUTPUT_VERSION = 1
_OF_OUTCOMES = ("slate", "clicks", "clicked", "reward", "rewards", "item_id", "position", "click", "session_id", "step")
_OF_A_HISTORY = {"time", "user_id", "reward", "rewards"}


@dataclass
class RankOptions:
    """The ranker, and the file to rank."""

    model_name_or_path: str | None = option(None, "The output_dir of a SlateQ run, or its Hub id.")
    input_file: str | None = option(None, f"A row for each user, in a slate log's columns: {FILE_FORMS}.")
    output_file: str | None = option(None, "A new JSONL file. By default, standard output.")
    slate_size: int | None = option(None, "Items in each slate. By default, all of a row's candidates.", low=1)
    slate_optimizer: str | None = option(None, "By default, the one that it was trained with.", choices=METHODS)
    items_file: str | None = option(None, "A table of item_id with item_features or item_text.")
    history_file: str | None = option(None, "Newer logs, with times. A request sees the rows before its own time.")
    log_columns: list[str] = option([], "Your names for columns, each NAME=YOURS. By default, the run's.")
    batch_size: int = option(256, "Rows ranked at once.", low=1)
    use_cpu: bool = option(False, "Stay on the CPU, though there is a GPU.")

    def __post_init__(self) -> None:
        check_options(self)
        require_flags(self, "model_name_or_path", "input_file")


OPTIONS = (RankOptions,)


@dataclass
class _Request:
    number: int
    cells: Row
    inputs: dict[str, Any]
    places: list[int]  # of the distinct candidates in the row's own list


def _read_requests(rows: Rows, catalogue: Catalogue | None, slate_size: int | None) -> Iterator[_Request]:
    rows.require_any("candidates", "slate", "item_texts", "item_features")
    ids_column = next((name for name in ("candidates", "slate") if name in rows), None)
    for number, row in rows:
        try:
            ids = row.get("candidates", row.get("slate"))
            if ids_column and not ids:
                raise CellError(f'"{ids_column}" is empty. List the candidates, or remove the row')
            inputs = read_inputs(rows, row, ids, catalogue)
            places = drop_repeats(inputs)
            if len(places) < (slate_size or 1):
                raise CellError(
                    f"a slate of {slate_size or 1} is larger than its {len(places)} candidates. Lower --slate_size"
                )
        except CellError as error:
            raise rows.refuse(number, error) from error
        yield _Request(number, row, inputs, places)


def _rank(ranker: Ranker, requests: list[_Request], options: RankOptions) -> Iterator[dict[str, Any]]:
    scores = ranker.served_scores(
        to_observation({key: [each.inputs[key] for each in requests] for key in requests[0].inputs})
    )
    size = options.slate_size or scores.mask.shape[1]
    slates = ranker.choose(scores, scores.mask[:, :size], options.slate_optimizer)
    results = (slates, scores.click_probabilities(slates), scores.q_values, scores.value(slates))
    for request, slate, chances, q_values, value in zip(requests, *(part.tolist() for part in results), strict=True):
        slate = [place for place in slate if place >= 0]
        line = {"row": request.number} | {
            key: request.cells[key] for key in ("session_id", "step") if key in request.cells
        }
        line["indices"] = [request.places[place] for place in slate]
        for key, name in (("item_ids", "slate"), ("item_texts", "item_texts")):
            if key in request.inputs:
                line[name] = [request.inputs[key][place] for place in slate]
        yield line | {
            "click_probabilities": chances[: len(slate)],
            "q_values": [q_values[place] for place in slate],
            "value": value,
            "format_version": _OUTPUT_VERSION,
        }


def _trained_columns(ranker: Ranker, name: str) -> dict[str, str]:
    """A ranker of 0.2.0 has them in its run's report alone."""
    return ranker.config.log_columns or parse_columns(report_of(name).get("config", {}).get("log_columns", ()))


def main() -> None:
    (options,) = parse_options(OPTIONS, {}, description=__doc__)
    if replies_of(name := options.model_name_or_path):
        raise UsageError(f"{name} holds a ranker of a model's own samples. Use `trl-ext predict --ranker {name}`.")
    with redirect_stdout(sys.stderr):
        ranker = Ranker.from_pretrained(name)
    # The run's names apply as far as this file has them: it has no clicks, for one.
    of_the_run = {} if options.log_columns else _trained_columns(ranker, name)
    columns = of_the_run or parse_columns(options.log_columns)
    optional = {*of_the_run, *(_OF_OUTCOMES if options.history_file else ())}
    rows, catalogue = open_tables(options.input_file, options.items_file, columns, optional=optional)
    requests = list(_read_requests(rows, catalogue, options.slate_size))
    check_widths(rows, [(request.number, request.inputs) for request in requests])
    if options.history_file:
        ranker.observe(logs_of(Rows(options.history_file, columns, optional=columns.keys() - _OF_A_HISTORY)))
    ranker.check_inputs(to_observation({key: [value] for key, value in requests[0].inputs.items()}))
    ranker.warn_of_missing_ids(requests[0].inputs, rows.source)
    if ranker.config.time_scales and "time" not in requests[0].inputs:
        warn_once(f'{rows.source} has no "{columns.get("time", "time")}", so each request sees the whole history.')
    if not options.use_cpu and torch.accelerator.is_available():
        ranker.to(torch.accelerator.current_accelerator())
    batches = (requests[start : start + options.batch_size] for start in range(0, len(requests), options.batch_size))
    with new_file(options.output_file) if options.output_file else nullcontext(sys.stdout) as file:
        write_jsonl((line for batch in batches for line in _rank(ranker, batch, options)), file)
