"""The report on a model that writes text: its stages side by side, and the verdict between them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trl_ext.evaluation.comparison import Comparison, side_by_side
from trl_ext.evaluation.report import Report
from trl_ext.evaluation.statistics import Examination
from trl_ext.evaluation.verdict import Verdict

NOT_COMPARED = "The start's weights are not at hand, and it has no scores of these rows as they are measured now."


class _StepZero(NamedTuple):
    """What the model of step 0 is called."""

    column: str
    gain: str
    in_reasons: str
    in_examples: str


_START = _StepZero("start, step 0", "its gain (95% interval)", "at step 0", "step 0")
_SUPERVISED = _StepZero("supervised", "PPO's gain (95% interval)", "after the supervised stage", "supervised")


class Stages(NamedTuple):
    """A run's models, examined on the same rows. Those that are not at hand are None."""

    start: Examination | None
    """Of step 0, which comes after any supervised stage."""
    kept: Examination
    last: Examination | None
    tries: int
    is_supervised: bool
    untrained: Examination | None

    def report(self, title: str, baselines: Mapping[str, Mapping[str, float]]) -> Report:
        """Where the start is kept, the last step is what is judged."""
        start, kept, last, names = self.start, self.kept, self.last, _SUPERVISED if self.is_supervised else _START
        figures: dict[str, Any] = {"after": kept.metrics, **baselines}
        columns: dict[str, Mapping[str, Any]] = {"start": self.untrained.metrics} if self.untrained else {}
        verdict, judged = Verdict(0, ["The start was kept."], []), None
        if start:
            figures |= {"before": start.metrics, "gain": {}}
            columns[names.column + " (kept)" * (not kept.step)] = start.metrics
        else:
            figures["not_compared"] = NOT_COMPARED
            verdict = Verdict(0, [NOT_COMPARED], ["Compare it with the start by `trl-ext compare`."])
        if kept.step:
            columns[f"kept, step {kept.step}"] = kept.metrics
        if kept.step and start:
            judged = Comparison(start, kept, self.tries, (names.in_reasons, f"at step {kept.step}"))
            verdict, figures, columns[names.gain] = judged.verdict(), figures | judged.figures, judged.gains
        if last:
            figures["last"] = {"step": last.step, "after": last.metrics}
            columns[f"last, step {last.step}"] = last.metrics
        if last and start:
            of_last = Comparison(start, last, places=(names.in_reasons, f"at step {last.step}"))
            said = of_last.verdict()
            figures["last"] |= of_last.figures | {"verdict": said.word}
            if not judged:
                judged, columns[names.gain] = of_last, of_last.gains
                reasons = [*said.reasons, "No step beat the start, which is kept."]
                verdict = Verdict(min(said.sign, 0), reasons, said.advice)
            elif said.sign < 0:
                reasons = [*verdict.reasons, f"The last step is worse: {' '.join(said.reasons)}"]
                verdict = verdict._replace(reasons=reasons)
        if self.is_supervised:
            verdict, figures = self._as_a_whole(verdict, figures)
        report = Report.of(verdict, figures, [side_by_side(title, {**columns, **baselines}, list(kept.metrics))])
        if judged and title != "Test":
            report.shown += judged.examples((names.in_examples, f"step {judged.after.step}"))
            report.outputs = judged.changed_outputs()
        return report

    def _as_a_whole(self, of_ppo: Verdict, figures: dict[str, Any]) -> tuple[Verdict, dict[str, Any]]:
        """Both stages against the untrained model, followed by what PPO added."""
        figures["supervised"] = figures.pop("before", None)
        figures["ppo"] = {"verdict": of_ppo.word, "reasons": of_ppo.reasons, "gain": figures.pop("gain", {})}
        if not self.kept.step:
            figures["kept"] = "the model of the supervised stage"
        verdict = Verdict(0, ["The untrained model is not at hand, so the run as a whole is not judged."], [])
        if self.untrained:
            place = f"at step {self.kept.step}" if self.kept.step else _SUPERVISED.in_reasons
            whole = Comparison(self.untrained, self.kept, self.tries, ("at the start", place))
            verdict, figures = whole.verdict(), figures | whole.figures
        added = " ".join(reason for reason in of_ppo.reasons if reason not in verdict.reasons)
        reasons = [*verdict.reasons, f"PPO's result is {of_ppo.word} against the supervised stage: {added}"]
        return Verdict(verdict.sign, reasons, list(dict.fromkeys([*verdict.advice, *of_ppo.advice]))), figures
