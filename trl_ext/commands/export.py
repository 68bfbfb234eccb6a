"""Write a trained model as one that plain transformers loads: any adapter merged, no checkpoints, and a model card.

trl-ext export --model_name_or_path runs/summarize-1 --output_dir my-summarizer
"""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from trl_ext.errors import UsageError, require_flags
from trl_ext.evaluation.report import store_report
from trl_ext.models.adapters import merge_adapter
from trl_ext.models.classifiers import is_classifier, load_classifier, saved_head
from trl_ext.models.files import find_file, follow_umask
from trl_ext.models.loading import Policy, load_policy, load_tokenizer, naming_failure
from trl_ext.options.fields import check_options, option
from trl_ext.options.run import CONFIG_FILE
from trl_ext.publishing.cleaning import clean_settings, public_report
from trl_ext.publishing.model_card import model_card
from trl_ext.runs.output_folder import report_of
from trl_ext.scripts.parsing import parse_options
from trl_ext.scripts.text_run import SUMMARY_DEFAULTS
from trl_ext.scripts.trained import as_trained

logger = logging.getLogger(__name__)


@dataclass
class ExportOptions:
    """The model, and the folder to write."""

    model_name_or_path: str | None = option(None, "A run's output folder, or one of its checkpoints.")
    output_dir: str | None = option(None, "A new or empty folder.")
    dtype: str = option(
        "float32", "The weights as saved. Merging is done in float32.", choices=("float32", "bfloat16", "float16")
    )
    license: str | None = option(None, "For the model card, as the Hub names it: apache-2.0, say.")
    trust_remote_code: bool = option(False, "Run the code that a Hub model brings with it.")

    def __post_init__(self) -> None:
        check_options(self)
        require_flags(self, "model_name_or_path", "output_dir")
        if (target := Path(str(self.output_dir))).exists() and (target.is_file() or any(target.iterdir())):
            raise UsageError(f"{target} is not empty. Pass another --output_dir.")


OPTIONS = (ExportOptions,)


def _load_reward(name: str, trust_remote_code: bool) -> Policy:
    with naming_failure("reward model", name):
        scores_steps = saved_head(name, trust_remote_code=trust_remote_code) == "tokens"
        auto_class = AutoModelForTokenClassification if scores_steps else AutoModelForSequenceClassification
        model, missing = load_classifier(auto_class, name, dtype="float32", trust_remote_code=trust_remote_code)
    if missing:
        raise UsageError(f'"{name}" has no weights for {min(missing)}. Pass the folder of `trl-ext reward`.')
    return model


def main() -> None:
    (options,) = parse_options(OPTIONS, {}, description=__doc__)
    name, target = options.model_name_or_path, Path(options.output_dir).resolve()
    is_reward = is_classifier(name)
    usage = {} if is_reward else SUMMARY_DEFAULTS | as_trained(vars(options))
    model = merge_adapter(
        (_load_reward if is_reward else load_policy)(name, trust_remote_code=options.trust_remote_code)
    )
    tokenizer = load_tokenizer(name, trust_remote_code=options.trust_remote_code)
    report = report_of(name)
    card = model_card(target.name, model, tokenizer, usage, public_report(report), license=options.license)
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:  # a failure leaves nothing
        draft = Path(scratch) / "model"
        model.to(getattr(torch, options.dtype)).save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        (draft / "README.md").write_text(card, encoding="utf-8")
        # `predict` and `evaluate` take their defaults from these two.
        if config := find_file(name, CONFIG_FILE):
            shutil.copyfile(config, draft / CONFIG_FILE)
        if report:
            store_report(draft, public_report(report))
        clean_settings(draft, report.get("local_names", ()))
        follow_umask(draft)
        target.mkdir(exist_ok=True)
        for path in draft.iterdir():
            path.replace(target / path.name)
    logger.info("The model and its card are in %s", options.output_dir)
