"""The flags of the slate recipe: the data, the simulator and the text model."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from peft import LoraConfig

from trl_ext.data.files import FILE_FORMS
from trl_ext.data.hub import NamedDataset
from trl_ext.options.fields import check_options, option
from trl_ext.options.rules import Rule, Rules, refuse_idle, refuse_if_set
from trl_ext.scripts.data_options import refuse_two_sources
from trl_ext.slateq.checks import holds_sessions_out
from trl_ext.slateq.config import EVAL_ENV_OPTIONS, LOG_OPTIONS, ONLINE_OPTIONS, TEXT_OPTIONS, SlateQConfig
from trl_ext.slateq.envs.simulator import InterestEvolution
from trl_ext.slateq.logs.cells import columns_to_find, parse_columns
from trl_ext.slateq.logs.reading import read_logs
from trl_ext.slateq.logs.slate_logs import HELD_OUT_SHARE, SlateLogs

logger = logging.getLogger(__name__)

_OF_LOGS = ("eval_file", "items_file", "log_columns", "all_candidates", *LOG_OPTIONS)
_OF_THE_SIMULATOR = ("num_candidates", "time_limit", "eval_wordings", *ONLINE_OPTIONS, *EVAL_ENV_OPTIONS)


@dataclass
class SlateData:
    """Data. Without logs, the interest-evolution simulator."""

    train_file: str | None = option(None, f"Click logs, with a row for each slate or impression: {FILE_FORMS}.")
    dataset_name: str | None = option(None, 'Logs on the Hub, instead of train_file: "train", and any "validation".')
    dataset_config: str | None = option(None, "The data set's configuration.")
    eval_file: str | None = option(None, "Held-out logs. Without them, the latest sessions are held out.")
    items_file: str | None = option(None, "A table of item_id with item_features or item_text.")
    log_columns: list[str] = option([], "Your names for columns, each NAME=YOURS.")
    all_candidates: bool = option(False, "Any item could have been shown: those of items_file, or all in the logs.")
    num_candidates: int = option(10, "The simulator's candidates at each step.", low=1)
    time_limit: int | None = option(None, "Cut the simulator's sessions after this many slates.", low=1)
    eval_wordings: str = option(
        "test", "With a text model, the simulator's titles to evaluate on.", choices=("train", "validation", "test")
    )

    IDLE_ERRORS: ClassVar[Rules] = [
        Rule("dataset_name", lambda c: c.dataset_name, ("dataset_config",)),
        Rule("train_file or dataset_name", lambda c: c.train_file or c.dataset_name, _OF_LOGS),
        Rule("the simulator, which logs replace", lambda c: not (c.train_file or c.dataset_name), _OF_THE_SIMULATOR),
    ]

    def __post_init__(self) -> None:
        check_options(self)
        refuse_two_sources(self.train_file, self.dataset_name)
        refuse_idle(self)

    def sources(self, args: SlateQConfig, as_text: bool) -> dict[str, Any]:
        """The arguments of `SlateQTrainer` that say where slates come from."""
        if self.train_file or self.dataset_name:
            return dict(zip(("train_dataset", "eval_dataset"), self._logs(args), strict=True))
        if not as_text:
            refuse_if_set(self, ["eval_wordings"], "without a text model", "Pass --model_name_or_path.")

        def simulator(users: int, wordings: str) -> InterestEvolution:
            size = args.slate_size or 3
            return InterestEvolution(users, self.num_candidates, size, wordings if as_text else None, self.time_limit)

        return {"env": simulator(args.num_envs, "train"), "eval_env": simulator(args.eval_episodes, self.eval_wordings)}

    def _logs(self, args: SlateQConfig) -> tuple[SlateLogs, SlateLogs | None]:
        columns, splits = parse_columns(self.log_columns), {}
        if self.dataset_name:
            found = NamedDataset(self.dataset_name, self.dataset_config, *columns_to_find(columns))
            names = ["train", "validation"] if "validation" in found else ["train"]
            splits = {name: found.split(name, "Save the logs to a file, and pass --train_file.")[0] for name in names}
        read = partial(read_logs, items=self.items_file, columns=columns, all_candidates=self.all_candidates)
        logs = read(self.train_file or splits["train"])
        if (held_out := self.eval_file or splits.get("validation")) is not None:
            return logs, read(held_out)
        if holds_sessions_out(args, logs):
            return logs, None
        logger.info("No --eval_file was given, so the last tenth of the logs is held out.")
        return logs.split(HELD_OUT_SHARE)


@dataclass
class SlateModel:
    """The text model. Without one, the heads read features and ids."""

    model_name_or_path: str | None = option(
        None, "An encoder or a cross-encoder, by Hub id or folder. The simulator then describes items in words."
    )
    use_peft: bool = option(False, "Train a LoRA adapter on the text model.")
    lora_r: int = option(8, "The adapter's rank.", low=1)
    lora_alpha: int = option(16, "The adapter's scale.", low=1)
    lora_target_modules: list[str] | None = option(None, "The layers to adapt. By default, every linear one.")

    IDLE_ERRORS: ClassVar[Rules] = [
        Rule(
            "model_name_or_path", lambda c: c.model_name_or_path, ("use_peft", "lora_", "eval_wordings", *TEXT_OPTIONS)
        ),
        Rule("use_peft", lambda c: c.use_peft, ("lora_",)),
    ]

    def __post_init__(self) -> None:
        check_options(self)
        refuse_idle(self)

    def peft_config(self) -> LoraConfig | None:
        """The adapter that `use_peft` asks for, or None."""
        layers = self.lora_target_modules or "all-linear"
        return LoraConfig(r=self.lora_r, lora_alpha=self.lora_alpha, target_modules=layers) if self.use_peft else None
