"""What the trainers of models that write text share: they are judged by their outputs, against their own start."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset

from trl_ext.data.documents import Documents
from trl_ext.data.files import are_same_rows, fingerprint
from trl_ext.errors import UsageError
from trl_ext.evaluation.comparison import JUNK, Comparison
from trl_ext.evaluation.report import Report
from trl_ext.evaluation.stages import NOT_COMPARED, Stages
from trl_ext.evaluation.statistics import Examination
from trl_ext.runs.keeper import stored_training_rows
from trl_ext.training.evaluator import EvalData, Evaluator
from trl_ext.training.judged import JudgedTrainer

logger = logging.getLogger(__name__)


class TextTrainer(JudgedTrainer):
    compares_with_start = True
    watched: tuple[str, ...] = ("reward", "kl", "entropy", "eval_reward", "eval_rouge1", "eval_cut_off")
    _supervised_folder: Path | None = None
    """That of a supervised stage before step 0."""

    def _use_evaluator(self, evaluator: Evaluator, train_rows: Any, eval_dataset: EvalData) -> None:
        self.evaluator, self.examiner, self._written = evaluator, evaluator.examiner, evaluator.written
        self.eval_dataset, self._train_data = evaluator.for_trainer(eval_dataset), fingerprint(train_rows)
        if self.criterion[1] in JUNK and self.args.given.get("greater_is_better") is None:
            self.args.choose(greater_is_better=False)
        references = {"summary_column": self.examiner.reference_column} if self.examiner.reference_column else {}
        self.args.of_the_recipe = {"prompt_column": "prompt", **references}  # for `predict`, unless a recipe has others
        self._note_training_rows(train_rows)
        for rows in self._splits(None, "eval").values() if eval_dataset is not None else ():
            self.note_overlap(rows, "validation")

    def _checked(self, dataset: Any, name: str) -> Any:
        return self.evaluator.checked(dataset, name)

    def _documents(self, rows: Any) -> Documents:
        return self.evaluator.documents(rows)

    def _examine(self, rows: Dataset, split: str) -> Examination:
        owns_folder = self.is_in_train or self.state.global_step > 0
        own = {} if self.eval_dataset is None else self._splits(None, "eval")
        name = (
            split if own.get(split, rows) is rows else f"{split}-other"
        )  # a report rests on the files of its own rows
        return self.evaluator.examine(rows, name, replace(self.state, global_step=self.weights_step), owns_folder)

    def _since_start(self, examination: Examination, split: str, tries: int = 1) -> Comparison | None:
        start = self.keeper.start(split, examination)
        return Comparison(start, examination, tries) if start else None

    def is_eligible(self, examination: Examination) -> bool:
        comparison = self._since_start(examination, self.criterion[0])
        return comparison.verdict().sign >= 0 if comparison else examination.metrics["empty"] <= 0.5

    def _review(self, examination: Examination, split: str) -> dict[str, float]:
        """Warn of junk that has risen since the start, and give the verdict so far as a number."""
        if not (examination.step and (comparison := self._since_start(examination, split))):
            return {}
        for change in comparison.junk_changes(1).values() if self.is_world_process_zero() else ():
            logger.warning('"%s": %s', split, change)
        return {"verdict": comparison.verdict().sign}

    def comparison(self, split: str = "eval") -> dict[str, Any]:
        """What training has changed, between the evaluation of step 0 and the latest.

        Args:
            split: The `metric_key_prefix` of both evaluations.

        Returns:
            Their metrics as "before" and "after", and each one's paired 95% interval under "gain".
        """
        if not (
            latest := self._latest.get(split) or (split == "eval" and self.keeper.scores.get(self.state.global_step))
        ):
            raise UsageError(f'Nothing was evaluated as "{split}" yet. Call evaluate first.')
        comparison = self._since_start(latest, split)
        return comparison.figures if comparison else {"after": latest.metrics, "not_compared": NOT_COMPARED}

    def _compare(self, rows: Dataset, split: str, tries: int) -> Report:
        keeper, step = self.keeper, self.weights_step
        scores = keeper.scores if split == self.criterion[0] else {}
        kept = scores.get(step) or self._examined(rows, split)
        if not keeper.start(split, kept):
            with keeper.visiting_start() as is_there:
                if is_there:
                    self._examined(rows, split)
        last = scores.get(self.state.global_step) if step < self.state.global_step else None
        beside = {}
        if self.examiner.reference_column:
            beside = {"lead": self.examiner.lead_baseline(rows), "references": self.examiner.of_references(rows)}
        beside = {name: metrics for name, metrics in beside.items() if metrics}
        untrained = None
        if stage := self._supervised_folder:
            with keeper.visiting_start(stage) as is_there:
                untrained = self._examined(rows, f"{split}-untrained") if is_there else None
        stages = Stages(keeper.start(split, kept), kept, last, tries, bool(stage), untrained)
        report = stages.report(self._title(split), beside)
        if last and (folder := keeper.where(last.step)):
            report.figures["last"]["folder"] = folder.name
        return report

    def _check_resumable(self, checkpoint: Path) -> None:
        super()._check_resumable(checkpoint)
        if not (are_same_rows(stored_training_rows(checkpoint), self._train_data) or self.args.ignore_data_skip):
            raise UsageError(
                f"{checkpoint} was trained on other rows than these. Pass the data options of that run, or set "
                "ignore_data_skip to go on with the new data from its start."
            )
