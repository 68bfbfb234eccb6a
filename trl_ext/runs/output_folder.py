"""Whether a run may take its `output_dir`, and what it does to the files that it finds there."""

from collections.abc import Collection, Iterable
from pathlib import Path

from trl_ext.options.run import CONFIG_FILE, RunOptions
from trl_ext.runs import checkpoints


def check(args: RunOptions, checkpoint: Path | None, loaded_from: Iterable[str | None]) -> None:
    if checkpoint and _is_in_place(checkpoint, args):
        return
    if args.overwrite_output_dir:
        checkpoints.refuse_deleting_inputs(Path(args.output_dir), loaded_from)
    else:
        checkpoints.refuse_used_folder(Path(args.output_dir))


def claim(args: RunOptions, checkpoint: Path | None, keep: Collection[Path]) -> None:
    output_dir = Path(args.output_dir)
    if checkpoint and _is_in_place(checkpoint, args):
        checkpoints.set_later_ones_aside(checkpoint)
    elif args.overwrite_output_dir or (output_dir / CONFIG_FILE).exists():
        checkpoints.clear_run(output_dir, keep)
    args.save(output_dir)


def _is_in_place(checkpoint: Path, args: RunOptions) -> bool:
    return checkpoint.resolve().parent == Path(args.output_dir).resolve()
