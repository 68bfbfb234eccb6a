"""The models that a run has passed through: its start, its supervised stage and its result."""

from typing import Any, NamedTuple

from trl_ext.webui.monitor.run import Run


class Stage(NamedTuple):
    name: str
    remark: str
    metrics: dict[str, Any]
    step: int = 0
    is_kept: bool = False
    is_untrained: bool = False
    """It lies before the supervised stage, whose model is the run's step 0."""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.remark})" if self.remark else self.name


def stages_of(run: Run) -> list[Stage]:
    """From the report; until there is one, from the evaluations so far. None stands twice."""
    report, kept = run.report, run.kept_step or 0
    if not report:
        return _so_far(run)
    if (steps := report.get("steps")) is None:
        return [Stage("Evaluated", "", report.get("after") or {})]
    if supervised := report.get("supervised"):
        stages = [Stage("Start", "untrained", report.get("before") or {}, is_untrained=True)]
        stages.append(Stage("Supervised stage", "step 0", supervised))
    else:
        stages = [Stage("Start", "step 0", report.get("before") or {})]
    if kept:
        stages.append(Stage("Result", f"step {kept}", report["after"], kept, is_kept=True))
    else:
        stages[-1] = stages[-1]._replace(remark="kept as the result", metrics=report["after"], is_kept=True)
    if last := report.get("last"):
        stages.append(Stage("Last", f"step {steps}, not kept", last["after"], steps))
    return [stage for stage in stages if stage.metrics]


def judged_stages(run: Run) -> list[Stage]:
    """Up to the model that the verdict is about, which is the last only where no step was kept."""
    return stages_of(run)[: -1 if run.kept_step and run.report.get("last") else None]


def _so_far(run: Run) -> list[Stage]:
    evaluations, first = _evaluations(run), "Supervised stage" if run.supervised.began else "Start"
    steps = (step for step in evaluations if step in (0, max(evaluations)))
    return [Stage("Latest" if step else first, f"step {step}", evaluations[step], step) for step in steps]


def _evaluations(run: Run) -> dict[int, dict[str, Any]]:
    by_step: dict[int, dict[str, Any]] = {}
    for line in run.logs:
        for name, value in line["metrics"].items():
            if name.startswith("eval_") and name != "eval_runtime":
                by_step.setdefault(line["step"], {})[name.removeprefix("eval_")] = value
    return by_step
