"""The time and memory that loading and checking a file take, for 10,000 rows and for 100,000.

python benchmarks/loading.py --forms csv jsonl parquet

Each figure comes from a new process with an empty cache, which does what `trl-ext summarize` does before training:
it reads the file, checks its columns, holds rows out, and counts every prompt's tokens. It needs Linux.
"""

import argparse
import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from datasets import Dataset, disable_progress_bars
from openpyxl import Workbook
from transformers import AutoTokenizer

from trl_ext.data.prompts import PromptEncoder
from trl_ext.data.sample import workshop_notes
from trl_ext.scripts.data_options import SummaryData

FORMS = ("csv", "csv.gz", "json", "jsonl", "parquet", "xlsx", "folder")
SIZES = (10_000, 100_000)


def rows(count: int) -> Iterator[dict[str, str]]:
    for number, note in enumerate(islice(cycle(workshop_notes().to_list()), count)):
        yield {"document": f"Job {number}. {note['document']}", "summary": note["summary"]}


def write(path: Path, form: str, count: int) -> None:
    cells = [("document", "summary"), *(tuple(row.values()) for row in rows(count))]
    if form.startswith("csv"):
        with gzip.open(path, "wt", 1, newline="") if form == "csv.gz" else path.open("w", newline="") as file:
            csv.writer(file).writerows(cells)
    elif form == "json":
        path.write_text(json.dumps(list(rows(count))))
    elif form == "xlsx":
        book = Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in cells:
            sheet.append(row)
        book.save(path)
    else:
        table = Dataset.from_list(list(rows(count)))
        {"jsonl": table.to_json, "parquet": table.to_parquet, "folder": table.save_to_disk}[form](path)


def resident(kind: str) -> float:
    """In MiB. "RssAnon" leaves out mapped files, whose pages the system takes back when it needs them."""
    return int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0]) / 1024


def measure(path: str, tokenizer: str) -> dict[str, float]:
    encoder = PromptEncoder(AutoTokenizer.from_pretrained(tokenizer), 512, "right", ("summarize: ", ""))
    peak, done = [resident("RssAnon")], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], resident("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    splits = SummaryData(train_file=path).load(has_chat_template=False)
    loaded = time.process_time()
    for split in (splits.train, splits.eval):
        encoder.check(split, path)
    done.set()
    seconds = {"load_s": loaded - start, "total_s": time.process_time() - start}
    return seconds | {"private_mib": peak[0], "with_mapped_mib": resident("VmHWM")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--tokenizer", default="google-t5/t5-small")
    parser.add_argument("--file", help="Measure this file alone, in this process.")
    options = parser.parse_args()
    disable_progress_bars()
    if options.file:
        print(json.dumps(measure(options.file, options.tokenizer)))
        return
    for form in options.forms:
        results = []
        for count in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder) / f"rows.{form}", form, count)
                command = [sys.executable, __file__, "--file", str(path), "--tokenizer", options.tokenizer]
                printed = subprocess.check_output(command, env=os.environ | {"HF_DATASETS_CACHE": folder})
                results.append(json.loads(printed.splitlines()[-1]))
        print(json.dumps({"form": form} | {name: [round(each[name], 2) for each in results] for name in results[0]}))


if __name__ == "__main__":
    main()
