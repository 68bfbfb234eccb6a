"""The models that a run has passed through: its start, its supervised stage and its result."""

from typing import Any, NamedTuple

from trl_ext.webui.monitor.run import Run


class Stage(NamedTuple):
    name: str
    remark: str
    metrics: dict[str, Any]
    source: Run
    step: int
    """Its outputs are those of `source` at this step."""
    is_kept: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} ({self.remark})" if self.remark else self.name


def stages_of(run: Run) -> list[Stage]:
    """From the report; until there is one, from the evaluations so far. None stands twice."""
    report, kept = run.report, run.kept_step or 0
    if not report:
        return _so_far(run)
    if (steps := report.get("steps")) is None:
        return [Stage("Evaluated", "", report.get("after") or {}, run, 0)]
    if supervised := report.get("supervised"):
        stages = [Stage("Start", "untrained", report.get("before") or {}, run.supervised, 0)]
        stages.append(Stage("Supervised stage", "step 0", supervised, run, 0))
    else:
        stages = [Stage("Start", "step 0", report.get("before") or {}, run, 0)]
    if kept:
        stages.append(Stage("Result", f"step {kept}", report["after"], run, kept, is_kept=True))
    else:
        stages[-1] = stages[-1]._replace(remark="kept as the result", metrics=report["after"], is_kept=True)
    if last := report.get("last"):
        stages.append(Stage("Last", f"step {steps}, not kept", last["after"], run, steps))
    return [stage for stage in stages if stage.metrics]


def _so_far(run: Run) -> list[Stage]:
    own, before_ppo = _evaluations(run), _evaluations(run.supervised)
    stages = [Stage("Start", "untrained", before_ppo[0], run.supervised, 0)] if 0 in before_ppo else []
    if 0 in own:
        stages.append(Stage("Supervised stage" if before_ppo else "Start", "step 0", own[0], run, 0))
    if step := max(own, default=0):
        stages.append(Stage("Latest", f"step {step}", own[step], run, step))
    elif not own and (step := max(before_ppo, default=0)):
        stages.append(Stage("Supervised stage", f"its step {step}", before_ppo[step], run.supervised, step))
    return stages


def _evaluations(run: Run) -> dict[int, dict[str, Any]]:
    by_step: dict[int, dict[str, Any]] = {}
    for line in run.logs:
        for name, value in line["metrics"].items():
            if name.startswith("eval_") and name != "eval_runtime":
                by_step.setdefault(line["step"], {})[name.removeprefix("eval_")] = value
    return by_step
