"""Looking at a plan's data and rewards before training on them. All of it reads files, or loads models."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from trl_ext.commands import check
from trl_ext.data.files import ROW_COLUMN, read_table
from trl_ext.data.hub import NamedDataset
from trl_ext.errors import UsageError, worded_for_form
from trl_ext.generation.episodes import Episode, Row, Turn
from trl_ext.generation.rollout import Rollout
from trl_ext.generation.texts import Written, text_decoder
from trl_ext.ppo import PPOConfig
from trl_ext.ppo.credit import CreditAssigner
from trl_ext.ppo.inputs import build_rewards
from trl_ext.rewards.answers import as_ground_truth
from trl_ext.rewards.named import RewardLoader, is_rouge
from trl_ext.rewards.texts import RewardFunction
from trl_ext.rewards.user_code import import_file
from trl_ext.scripts.data_options import DataOptions, SummaryData
from trl_ext.scripts.lengths import fit_length
from trl_ext.scripts.model_options import ModelOptions, RewardOptions
from trl_ext.scripts.parsing import Options
from trl_ext.slateq.logs.cells import COLUMNS, columns_to_find, parse_columns
from trl_ext.webui.form.config_files import write_config
from trl_ext.webui.form.plan import Plan
from trl_ext.webui.form.validation import build
from trl_ext.webui.monitor.logs import as_on_terminal, last_error
from trl_ext.webui.monitor.processes import child_environment

_PREVIEW_ROWS = 5
_CELL_CHARACTERS = 240
_MOST_CHECK_SECONDS = 1800


def preview_rows(plan: Plan) -> dict[str, Any]:
    """The first rows of the training data, as the recipes' reader gives them."""
    wanted = [value for name in plan.recipe.fields if name.endswith("_column") and (value := _value(plan, name))]
    meanings = parse_columns(_value(plan, "log_columns") or ())
    wanted += columns_to_find(meanings)[0] if plan.recipe.is_slateq else []
    if path := plan.chosen.get("train_file"):
        table, source = read_table(path, wanted), Path(path).name
    elif source := plan.chosen.get("dataset_name", ""):
        found = NamedDataset(source, plan.chosen.get("dataset_config"), wanted)
        table, _ = found.split(plan.chosen.get("dataset_train_split", "train"), "Name another split.")
    elif data_class := plan.recipe.class_of(DataOptions):
        table, source = build(data_class, plan.chosen).load(has_chat_template=False).train, "The built-in sample"
        table = table.remove_columns("prompt") if "document_column" in plan.recipe.fields else table
    else:
        raise UsageError("Without train_file, this recipe learns in its simulator, which has no rows to show.")
    columns = [name for name in table.column_names if name != ROW_COLUMN]
    rows = [[_cell(table[index][name]) for name in columns] for index in range(min(len(table), _PREVIEW_ROWS))]
    pickers = {"meanings": meanings, "log_names": list(COLUMNS) if plan.recipe.is_slateq else []}
    return {"source": source, "count": len(table), "columns": columns, "rows": rows} | pickers


def score_text(plan: Plan, document: str, reference: str, text: str) -> dict[str, Any]:
    """What training would pay if the policy wrote `text`, as a record like those in a run's `predictions`."""
    reward_class, args = _reward_class(plan), _fitted_config(plan)
    options = build(reward_class, plan.chosen)
    column = _value(plan, "summary_column") or _value(plan, "reference_column")
    if not reference.strip() and any(map(is_rouge, options.reward_funcs)):
        raise UsageError("ROUGE compares the text with a reference. Type one.")
    loader = options.loader(column if reference.strip() else None, args.trust_remote_code)
    import_file.cache_clear()  # a user's own reward is read again, since it may have been edited
    functions = [loader.load(name) if ".py" in name else _kept(loader, name) for name in options.reward_funcs]

    tokenizer = build(ModelOptions, plan.chosen).tokenizer(args.trust_remote_code)
    as_chat = _value(plan, "use_chat_template")
    as_chat = tokenizer.chat_template if as_chat is None else as_chat
    row: Row = {_value(plan, "document_column") or _value(plan, "prompt_column"): document, column: reference}
    row |= dict.fromkeys(("ground_truth", "solution"), as_ground_truth(reference))
    episode = Episode(row | {"prompt": [{"role": "user", "content": document}] if as_chat else document}, [])
    ids = [*tokenizer.encode(text, add_special_tokens=False, verbose=False), tokenizer.eos_token_id]
    written = Written(text_decoder(tokenizer, ids[-1:]), [], ids[: args.max_completion_length])
    episode.add(Turn(written, has_stopped=len(ids) <= args.max_completion_length))

    with closing(build_rewards(functions, None, args, has_environment=False)) as rewards:
        grades = rewards.grade(Rollout([episode]).reward_inputs(trainer_state=TrainerState()))
    scores, _ = grades.on_tokens([episode], len(written.ids), args.sentence_credit, args.discounts_sentences)
    paid = CreditAssigner(args, None).shape(scores, torch.ones_like(scores), torch.tensor([[episode.is_cut_off]]))
    total = grades.scores_of(0)["reward"]
    return {
        "prediction": written.text,
        "sentences": grades.sentence_rows(0),
        "scores": {name: grading.grades[0].total for name, grading in grades.gradings.items()},
        "weighted": total,
        "paid": None if total is None else paid.sum().item(),
        **{"tokens": len(ids), "is_cut_off": episode.is_cut_off, "args": args},
    }


def _value(plan: Plan, name: str) -> Any:
    return next(iter(plan.values(name).values())) if name in plan.recipe.fields else None


def run_check(plan: Plan) -> dict[str, Any]:
    """`trl-ext check`'s table, warnings and output. It is a child process, which gives the model's memory back."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "check.yaml"
        config.write_text(write_config(check_options(plan)), encoding="utf-8")
        try:
            result = subprocess.run(
                [sys.executable, "-P", "-m", "trl_ext.cli", "check", "--config", str(config)],
                env=child_environment(),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_MOST_CHECK_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise UsageError("The check took half an hour, and was ended. Run trl-ext check in a terminal.") from error
    printed = as_on_terminal(result.stdout)
    if result.returncode:
        errors = as_on_terminal(result.stderr)
        raise UsageError(f"The check failed: {last_error(errors) or errors[-2000:]}")
    lines = [line.strip() for line in printed.splitlines()]
    header, rows = _table_rows(lines, "┃"), _table_rows(lines, "│")
    return {
        "title": next((line for line in lines if line.startswith("Mean reward")), ""),
        "header": [" ".join(parts).strip() for parts in zip(*header, strict=True)],
        "rows": rows,
        "warnings": [worded_for_form(each) for each in re.findall(r"^warning: (.*)", printed, re.MULTILINE)],
        "output": printed,
    }


def _table_rows(lines: list[str], edge: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(edge)[1:-1]] for line in lines if line.startswith(edge)]


def check_options(plan: Plan) -> Options:
    """The plan's options, as `trl-ext check` names them."""
    _reward_class(plan)
    length = _fitted_config(plan).max_completion_length
    names = {"prompt_column": "document_column", "reference_column": "summary_column"}
    is_for_prompts = "prompt_column" in plan.recipe.fields
    options: Options = {"prompt_template": "{prompt}", "max_prompt_length": None} if is_for_prompts else {}
    options |= {names.get(name, name): value for name, value in plan.chosen.items()}
    options["max_completion_length"] = length
    known = {spec.name for each in check.OPTIONS for spec in fields(each)} - check.TRAINING_ONLY
    return {name: value for name, value in options.items() if name in known}


def _fitted_config(plan: Plan) -> Any:
    """With the length limit that the recipe would take from the references."""
    plan.require_valid()
    if plan.config.max_completion_length is None:
        if not plan.recipe.class_of(SummaryData):
            raise UsageError("max_completion_length is not set. Set it under Configure.")
        data, model = build(SummaryData, plan.chosen), build(ModelOptions, plan.chosen)
        rows = data.load(has_chat_template=False).train
        fit_length(plan.config, rows, data.summary_column, model.tokenizer(plan.config.trust_remote_code))
    if plan.recipe.is_ppo:
        return plan.config
    # A ranking head learns the weighted total, which is what PPO pays with no shaping.
    shared = ("max_completion_length", "reward_weights", "bf16")
    return PPOConfig(**{name: getattr(plan.config, name) for name in shared})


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
