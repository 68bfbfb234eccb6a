"""What the kinds of `trl-ext evaluate` share: the folder of their results."""

from dataclasses import asdict, dataclass
from pathlib import Path

from trl_ext.errors import UsageError, require_flags
from trl_ext.evaluation.report import REPORT_FILE, Report, store_report, versions
from trl_ext.options.fields import check_options, option
from trl_ext.options.run import CONFIG_FILE


@dataclass
class ScoringOptions:
    """Of a model that writes no text. A subclass adds `model_name_or_path` and `eval_file`."""

    output_dir: str | None = option(None, "A new folder for the results. By default, runs/evaluate-N.")
    use_cpu: bool = option(False, "Stay on the CPU, though there is a GPU.")

    def __post_init__(self) -> None:
        check_options(self)
        require_flags(self, "model_name_or_path", "eval_file")
        refuse_earlier_results(str(self.output_dir))

    def publish(self, report: Report) -> None:
        store_report(Path(str(self.output_dir)), report.to_dict() | {"versions": versions(), "config": asdict(self)})
        print(report, flush=True)


def refuse_earlier_results(output_dir: str) -> None:
    if any(Path(output_dir, name).exists() for name in (REPORT_FILE, CONFIG_FILE)):
        raise UsageError(f"{output_dir} holds a run or a report already. Pass another --output_dir.")
