"""Logged numbers as charts. Places are percentages of the plot, from its top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trl_ext.webui.markup import format_number
from trl_ext.webui.monitor.run import Run

Point = tuple[float, float]

# The first of these that a run logs are shown until the user chooses.
_USUAL = (
    *("env/success_rate", "eval_success_rate", "episode_return", "eval_mean_return", "eval_ndcg", "reward"),
    *("eval_reward", "eval_rouge1", "supervised/loss", "kl", "entropy", "turns", "completions/mean_length"),
    *("eval_log_likelihood", "td_error", "choice_loss", "q_values", "value_loss", "eval_auc", "eval_accuracy"),
    "loss",
)
_STAGE = "supervised/"
_USUAL_COUNT = 6
_MOST_POINTS = 300


@dataclass(frozen=True)
class Chart:
    metric: str
    latest: str
    lines: list[tuple[int, list[Point]]]
    """Each with the place of its run among those shown."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    is_whole: bool = False

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """Two to five round numbers."""
        power = 10.0 ** math.floor(math.log10((self.high - self.low) / 4))
        gap = next(power * factor for factor in (1, 2, 5, 10) if (self.high - self.low) / (power * factor) < 5)
        gap = max(gap, 1) if self.is_whole else gap
        values = [count * gap for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return [(self.place(value), f"{value:,.7g}".replace("-", "−", value < 0)) for value in values]


def metric_names(runs: Sequence[Run]) -> list[str]:
    own = {name for run in runs for line in run.logs for name in line["metrics"]}
    return sorted(own | {_STAGE + name for run in runs for line in run.supervised.logs for name in line["metrics"]})


def charts(runs: Sequence[Run], metrics: Sequence[str]) -> list[Chart]:
    logged = set(metric_names(runs))
    if wanted := [name for name in metrics if name in logged]:
        return [_chart(name, runs) for name in wanted]
    usual, own = list[Chart](), set(metric_names(runs[:1])) or logged
    for chart in (_chart(name, runs) for name in _USUAL if name in own):
        is_repeat = any((chart.lines, chart.latest) == (each.lines, each.latest) for each in usual)
        if not (is_repeat and chart.metric == "eval_rouge1"):  # it is eval_reward again where ROUGE is the reward
            usual.append(chart)
    return usual[:_USUAL_COUNT]


def _chart(metric: str, runs: Sequence[Run]) -> Chart:
    name, runs = metric.removeprefix(_STAGE), [run.supervised if metric.startswith(_STAGE) else run for run in runs]
    series = [[(line["step"], line["metrics"][name]) for line in run.logs if name in line["metrics"]] for run in runs]
    lines = {place: _thinned(points) for place, points in enumerate(series) if points}
    values = [value for points in lines.values() for _, value in points]
    low, high = min(values), max(values)
    is_flat = math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-30)
    margin = (abs(high) / 10 if abs(high) > 1e-30 else 1) if is_flat else (high - low) / 12
    across = _Axis(0, max(1, *(run.logs[-1]["step"] for run in runs if run.logs)), is_whole=True)
    up = _Axis(low - margin, high + margin)
    return Chart(
        metric,
        latest=format_number(series[0][-1][1]) if series[0] else "",
        lines=[(at, [(across.place(x), round(100 - up.place(y), 2)) for x, y in each]) for at, each in lines.items()],
        x_ticks=across.ticks(),
        y_ticks=[(round(100 - place, 2), label) for place, label in up.ticks()],
    )


def _thinned(points: list[Point]) -> list[Point]:
    """A long curve is drawn through the means of neighbours."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]
