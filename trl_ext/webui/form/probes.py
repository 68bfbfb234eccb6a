"""Looking at a plan's data and rewards before training on them. All of it reads files, or loads models."""

import json
from dataclasses import fields
from functools import lru_cache
from typing import Any

from transformers import TrainerState

from trl_ext.commands import check
from trl_ext.data.files import ROW_COLUMN, read_table
from trl_ext.data.hub import NamedDataset
from trl_ext.errors import UsageError
from trl_ext.generation.rollout import RewardInputs
from trl_ext.generation.texts import without_reasoning
from trl_ext.rewards.combined import RewardSet
from trl_ext.rewards.managers import Manager
from trl_ext.rewards.named import RewardLoader
from trl_ext.rewards.steps import Steps
from trl_ext.rewards.texts import RewardFunction
from trl_ext.rewards.user_code import import_file
from trl_ext.scripts.data_options import DataOptions
from trl_ext.scripts.model_options import RewardOptions
from trl_ext.scripts.parsing import Options
from trl_ext.webui.form.plan import Plan
from trl_ext.webui.form.validation import build

_PREVIEW_ROWS = 5
_CELL_CHARACTERS = 240


def preview_rows(plan: Plan) -> dict[str, Any]:
    """The first training rows, read as the recipe reads them."""
    if data_class := plan.recipe.class_of(DataOptions):
        data = build(data_class, plan.chosen)
        splits = data.load(has_chat_template=False)
        is_copy = "prompt" not in (getattr(data, "prompt_column", None), getattr(data, "document_column", None))
        table = splits.train.remove_columns("prompt") if is_copy else splits.train
        caption = f"{len(table):,} rows to train on, and {len(splits.eval):,} to evaluate on."
        caption += "" if data.train_file or data.dataset_name else " They are the built-in sample."
    elif path := plan.chosen.get("train_file"):
        table = read_table(path)
        caption = f"{len(table):,} rows."
    elif name := plan.chosen.get("dataset_name"):
        table, _ = NamedDataset(name, plan.chosen.get("dataset_config"), ()).split("train", "Name another data set.")
        caption = f"{len(table):,} rows."
    else:
        raise UsageError("Without train_file, this recipe learns in its simulator, which has no rows to show.")
    columns = [name for name in table.column_names if name != ROW_COLUMN]
    rows = [table[index] for index in range(min(len(table), _PREVIEW_ROWS))]
    return {"caption": caption, "columns": columns, "rows": [[_cell(row[name]) for name in columns] for row in rows]}


def score_text(plan: Plan, document: str, reference: str, summary: str) -> dict[str, Any]:
    """What the plan's rewards pay for `summary`, as a record like those in a run's `predictions`."""
    options = build(_reward_class(plan), plan.chosen)
    column = plan.chosen.get("summary_column") or plan.chosen.get("reference_column") or "summary"
    if not reference.strip() and any(name.startswith("rouge") for name in options.reward_funcs):
        raise UsageError("ROUGE compares the summary with a reference. Type one.")
    loader = options.loader(column)
    import_file.cache_clear()  # a user's own reward is read again, since it may have been edited
    functions = [loader.load(name) if ".py" in name else _kept(loader, name) for name in options.reward_funcs]
    weights = plan.chosen.get("reward_weights")
    if weights and len(weights) != len(functions):
        plan.require_valid()
    row = {"prompt": document, plan.chosen.get("document_column", "document"): document}
    row |= {column: reference, "ground_truth": reference}
    inputs = RewardInputs.of(
        [row], [summary], [without_reasoning(summary)], completion_ids=None, trainer_state=TrainerState()
    )
    steps = Steps(plan.chosen.get("step_unit") or "sentence", plan.chosen.get("step_separator"))
    gradebook = RewardSet(functions, weights, Manager(steps=steps)).grade(inputs)
    scores = {name: grading.grades[0].total for name, grading in gradebook.gradings.items()}
    total = gradebook.totals()[0]
    scores["reward"] = None if total.isnan() else total.item()
    return {"prediction": summary, "sentences": gradebook.sentence_rows(0), "scores": scores}


def check_options(plan: Plan) -> Options:
    """The plan's options, as `trl-ext check` names them."""
    _reward_class(plan)
    plan.require_valid()
    names = {"prompt_column": "document_column", "reference_column": "summary_column"}
    is_for_prompts = "prompt_column" in plan.recipe.fields
    options: Options = {"prompt_template": "{prompt}", "max_prompt_length": None} if is_for_prompts else {}
    options |= {names.get(name, name): value for name, value in plan.chosen.items()}
    known = {spec.name for each in check.OPTIONS for spec in fields(each)} - check.TRAINING_ONLY
    return {name: value for name, value in options.items() if name in known}


def _reward_class(plan: Plan) -> type:
    if not (found := plan.recipe.class_of(RewardOptions)):
        raise UsageError(
            f'"{plan.recipe.title}" has no rewards to choose. Under Configure, choose one that has a Reward panel.'
        )
    return found


@lru_cache(maxsize=4)
def _kept(loader: RewardLoader, name: str) -> RewardFunction:
    return loader.load(name)


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _CELL_CHARACTERS else text[:_CELL_CHARACTERS] + "…"
