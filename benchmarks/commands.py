"""CPU seconds of each command from start to end, on one thread, beside those of another checkout.

python benchmarks/commands.py --train_file train.csv --columns dialogue section_text --rows 256 --before ../earlier
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from datasets import Dataset

from trl_ext.data.files import read_table

ROOT = Path(__file__).parent.parent
_T5 = "--model_name_or_path google-t5/t5-small --max_completion_length 64"
_RUN = "--train_file rows.jsonl --eval_file few.jsonl --report_to none --output_dir run --overwrite_output_dir"
COMMANDS = {
    "--help": "-m trl_ext.cli --help",
    "summarize --help": "-m trl_ext.cli summarize --help",
    "check": "-m trl_ext.cli check --train_file rows.jsonl",
    "predict": f"-m trl_ext.cli predict {_T5} --input_file rows.jsonl",
    "evaluate": f"-m trl_ext.cli evaluate {_T5} --eval_file rows.jsonl",
    "summarize-sft": f"-m trl_ext.cli summarize-sft {_T5} {_RUN} --num_train_epochs 1",
    "summarize-rank": f"-m trl_ext.cli summarize-rank {_T5} {_RUN} --num_generations 4",
    "reward": "-m trl_ext.cli reward --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 "
    f"{_RUN} --train_file pairs.jsonl --eval_file few_pairs.jsonl --num_train_epochs 1",
    "own loop": f"{ROOT / 'benchmarks' / 'loops' / 'own_loop.py'} rows.jsonl",
}
GENERATE = f"{ROOT / 'benchmarks' / 'loops' / 'plain_generate.py'} rows.jsonl"
_HELD_OUT = 8


def seconds(command: str, checkout: Path, folder: Path) -> float:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, variables = spent(), {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, *command.split()], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{command} failed in {checkout}:\n{result.stderr[-2000:]}")
    return spent() - start


def write_rows(table: Dataset, columns: list[str], count: int, folder: Path) -> None:
    """In a pair, a document's own summary beats another's."""
    rows = [{"document": row[columns[0]], "summary": row[columns[1]]} for row in table.select(range(count + _HELD_OUT))]
    pairs = [
        {"prompt": row["document"], "chosen": " " + row["summary"], "rejected": " " + rows[place - 1]["summary"]}
        for place, row in enumerate(rows)
    ]
    files = {"rows": rows[:count], "few": rows[count:], "pairs": pairs[:count], "few_pairs": pairs[count:]}
    for name, part in files.items():
        Dataset.from_list(part).to_json(folder / f"{name}.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--columns", nargs=2, default=["document", "summary"])
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--before", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    args = parser.parse_args()
    table, checkouts = read_table(args.train_file, args.columns), {"before": args.before, "now": ROOT}
    for name in args.only:
        sides = {side: (COMMANDS[name], checkout) for side, checkout in checkouts.items() if checkout}
        times = []
        for side, (command, checkout) in (
            sides | ({"generate": (GENERATE, ROOT)} if name == "predict" else {})
        ).items():
            with tempfile.TemporaryDirectory() as folder:
                write_rows(table, args.columns, args.rows, Path(folder))
                times.append(f"{side} {seconds(command, checkout, Path(folder)):.1f}")
        print(f"{name}: {', '.join(times)}", flush=True)


if __name__ == "__main__":
    main()
