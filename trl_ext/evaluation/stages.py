"""The report of a run that had a supervised stage: the start, that stage and the result, with what PPO added."""

import re
from collections.abc import Mapping
from typing import Any

from trl_ext.evaluation.comparison import Comparison
from trl_ext.evaluation.report import Report, Table
from trl_ext.evaluation.statistics import Examination
from trl_ext.evaluation.verdict import Verdict

_AT_THE_START, _AFTER_THE_STAGE = "at the start", "after the supervised stage"


def with_supervised_stage(of_ppo: Report, start: Examination | None, kept: Examination, tries: int) -> Report:
    """`of_ppo` compares `kept` with the supervised model. The whole run is judged against `start`, if it is at hand."""
    figures = dict(of_ppo.figures)
    supervised, gain = figures.pop("before", None), figures.pop("gain", {})
    figures |= {"supervised": supervised, "ppo": {"verdict": of_ppo.verdict, "reasons": of_ppo.reasons, "gain": gain}}
    verdict = Verdict(0, ["The untrained model is not at hand, so the run as a whole is not judged."], [])
    if start:
        place = f"at step {kept.step}" if kept.step else _AFTER_THE_STAGE
        whole = Comparison(start, kept, tries, (_AT_THE_START, place))
        verdict, figures = whole.verdict(), figures | whole.figures
    added = [
        reason.replace("at step 0", _AFTER_THE_STAGE) for reason in of_ppo.reasons if reason not in verdict.reasons
    ]
    reasons = [*verdict.reasons, f"PPO's result is {of_ppo.verdict} against the supervised stage: {' '.join(added)}"]
    advice = list(dict.fromkeys([*verdict.advice, *of_ppo.advice]))
    shown = [
        _with_start(part, start.metrics if start else {})
        if isinstance(part, Table)
        else re.sub("^  step 0: ", "  supervised: ", part)
        for part in of_ppo.shown
    ]
    report = Report.of(Verdict(verdict.sign, reasons, advice), figures, shown)
    report.outputs = of_ppo.outputs
    return report


def _with_start(table: Table, start: Mapping[str, Any]) -> Table:
    header = [name.replace("start, step 0", "supervised").replace("its gain", "PPO's gain") for name in table.header]
    if not start:
        return table._replace(header=header)
    rows = [[row[0], start.get(str(row[0])), *row[1:]] for row in table.rows]
    return Table(table.title, [header[0], "start", *header[1:]], rows)
