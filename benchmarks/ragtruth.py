"""Write RAGTruth's validation rows (Niu et al. 2024) as one file for QA and summaries, and one for data2txt.

python benchmarks/ragtruth.py FOLDER

FOLDER holds validation.jsonl.gz, with the columns task, document, completion and spans.
"""

import argparse
from pathlib import Path

from trl_ext.data.files import read_table
from trl_ext.data.output import write_jsonl

TASKS = {"texts.jsonl": ("qa", "summary"), "records.jsonl": ("data2txt",)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    table = read_table(parser.parse_args().folder / "validation.jsonl.gz")
    for name, tasks in TASKS.items():
        with Path(name).open("w", encoding="utf-8") as file:
            write_jsonl((row for row in table if row["task"] in tasks), file)


if __name__ == "__main__":
    main()
