"""The logs of a run, divided so that nothing is judged on rows that it was fitted on."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from trl_ext.options.fields import overridden
from trl_ext.slateq import checks
from trl_ext.slateq.config import SlateQConfig
from trl_ext.slateq.evaluation.baselines import fit_baselines
from trl_ext.slateq.evaluation.measures import evaluate_on_logs
from trl_ext.slateq.evaluation.scored_logs import BY_CHOICE, ScoredLogs
from trl_ext.slateq.evaluation.selection import select_serving
from trl_ext.slateq.learning.state_file import read_state
from trl_ext.slateq.logs.cells import Table
from trl_ext.slateq.logs.reading import as_logs
from trl_ext.slateq.logs.slate_logs import HELD_OUT_SHARE, SlateLogs
from trl_ext.slateq.model.baselines import Baselines
from trl_ext.slateq.model.history import History
from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.model.serving import Serving

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 20_000  # slates


class RunLogs:
    """The heads learn from `train`, `deciding` chooses what is served, and `reported` is evaluated on.

    Each is None where the run has no such logs. `unsplit` has all three, if they were given as one.
    """

    def __init__(
        self, train: Table | SlateLogs | None, held_out: Table | SlateLogs | None, model: object, args: SlateQConfig
    ) -> None:
        columns = model.config.log_columns if isinstance(model, Ranker) else {}
        self.train = None if train is None else as_logs(train, columns)
        self.columns = columns if self.train is None else self.train.columns
        self.deciding = self.reported = None if held_out is None else as_logs(held_out, self.columns)
        self.history, self.time_scales = _history_of(self.train, model)
        self.unsplit: SlateLogs | None = None
        self._baselines: Baselines | None = None
        self._final_baselines: Baselines | None = None
        self._untrained_similarity: Tensor | None = None
        if self.train is None:
            return
        if self.time_scales:
            self.train = self.train.with_history(self.history, self.time_scales)
        if held_out is None and checks.holds_sessions_out(args, self.train):
            self.unsplit = self.train
            self.train, self.deciding, self.reported = _hold_out(self.train)
        if self.time_scales:
            self.history = self.history.needed_from(self.train.latest().observation["time"].min(), self.time_scales)
            if self.unsplit is None and self.reported is not None:
                self.history = self.history.merged(self.reported.history())

    def fit_baselines(self, ranker: Ranker, args: SlateQConfig) -> None:
        """Once held-out sessions have chosen a baseline, it is served as fitted on them too."""
        fit = partial(fit_baselines, ranker, batch_size=args.per_device_eval_batch_size)
        self._baselines = None if self.train is None else fit(self.train)
        self._final_baselines = self._baselines if self.unsplit is None else fit(self.unsplit)

    def start_from_baselines(self, ranker: Ranker, args: SlateQConfig) -> None:
        assert self._baselines is not None
        if args.serve != "value":
            ranker.config.serving = asdict(BY_CHOICE)
        if ranker.config.compares_texts and ranker.choice_head is not None:
            start = self._baselines.models["untrained"]
            ranker.choice_head.start_from_similarity(start.slopes[0], start.intercept)
        if ranker.trains_backbone and self.reported is not None:
            self._untrained_similarity = self._scored(ranker, self.reported, args).heads.similarity

    def decide_serving(self, ranker: Ranker, args: SlateQConfig) -> None:
        assert self.train is not None
        ranker.baselines = self._final_baselines
        ranker.config.lookahead = {"discount": args.discount, "n_step": args.n_step, "target": args.target}
        serving = Serving(reasons=["Both heads are served as they are, since serve=value."])
        if args.serve != "value":
            scored = self._scored(ranker, self.deciding or self.train, args)
            serving = select_serving(scored, is_held_out=self.deciding is not None, tries_value=args.serve == "auto")
        ranker.config.serving = asdict(serving)

    def measure(self, ranker: Ranker, logs: SlateLogs, args: SlateQConfig) -> dict[str, float]:
        """`logs` are `reported`, or any that the run has not seen."""
        scored = self._scored(ranker, logs, args)
        if logs is self.reported:
            return evaluate_on_logs(scored, self._baselines, self._untrained_similarity)
        return evaluate_on_logs(scored, self._final_baselines)

    def _scored(self, ranker: Ranker, logs: SlateLogs, args: SlateQConfig) -> ScoredLogs:
        # A ranker that was trained here has baselines of all sessions, which have seen those that were held out.
        is_held_out, history = logs is self.reported or logs is self.deciding, ranker.history
        baselines = self._baselines if is_held_out and ranker.baselines is self._final_baselines else ranker.baselines
        if not is_held_out and logs is not self.train and ranker.config.time_scales:
            history = history.merged(logs.history())
        with overridden(ranker, history=history):
            return ScoredLogs(ranker, logs, baselines, args.per_device_eval_batch_size)

    def split_as_before(self, checkpoint: Path, args: SlateQConfig) -> bool:
        """Release 0.1.0 held no session out, and 0.2.0 a random tenth. False if `checkpoint` is of neither."""
        logs, path = self.unsplit, checkpoint / "slateq_state_0.npz"
        if logs is None or self.train is None or not path.exists():
            return False
        rows = read_state(path)["source"]["layout"]["rows"]
        if rows == len(logs):
            logger.warning(
                "%s was trained on all sessions, and goes on so, which flatters its report. It serves by value.",
                checkpoint,
            )
            self.train, self.unsplit, args.serve = logs, None, "value"
            return True
        if rows == len(self.train):
            return False
        train, held_out = _split_at_random(logs)
        if rows != len(train):
            return False
        logger.warning("%s held sessions out at random, and goes on so, which flatters its report.", checkpoint)
        self.train, self.deciding, self.reported, self._untrained_similarity = train, held_out, held_out, None
        return True


def _history_of(logs: SlateLogs | None, model: object) -> tuple[History, list[float]]:
    """With the lengths of its windows, of which a ranker that keeps no history has none."""
    if isinstance(model, Ranker):
        scales = model.config.time_scales
        return model.history.merged(logs.history()) if logs and scales else model.history, scales
    history = logs.history() if logs and "time" in logs.observation else None
    if not (history and (scales := history.time_scales())):
        return History.empty(), []
    history.refuse_stray_times(scales[:1])  # the longer ones follow the log's span, stray rows and all
    return history, scales


def _hold_out(logs: SlateLogs) -> tuple[SlateLogs, SlateLogs, SlateLogs]:
    """Logs to train on, later ones to decide what is served, and the latest to report on."""
    earlier, later = logs.split(min(2 * HELD_OUT_SHARE, _MOST_HELD_OUT / len(logs)))
    order = "time" if "time" in logs.observation else 'the order of the file, since it has no "time"'
    logger.info("No held-out logs were given, so the last %d slates are held out, by %s.", len(later), order)
    return earlier, *later.split(0.5)


def _split_at_random(logs: SlateLogs) -> tuple[SlateLogs, SlateLogs]:
    sessions = np.random.default_rng(0).permutation(np.unique(logs.session))
    is_held_out = np.isin(logs.session, sessions[: round(HELD_OUT_SHARE * len(sessions))])
    return logs.keep(np.flatnonzero(~is_held_out)), logs.keep(np.flatnonzero(is_held_out))
