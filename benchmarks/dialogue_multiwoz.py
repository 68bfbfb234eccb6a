"""The MultiWOZ config against each kind of simulated user: the rules, imitation, and PPO trained against that user.

python benchmarks/dialogue_multiwoz.py multiwoz --users usual misheard --seeds 1 2 3

The runs of a seed share one imitation. A run whose report exists is not repeated.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from trl_ext.evaluation.report import REPORT_FILE, Table, read_report

RECIPES = Path(__file__).parent.parent / "recipes"
USERS = {
    "usual": "",
    "misheard": "--mishear_rate 0.2",
    "changeable": "--change_of_mind 0.5",
    "terse": "--acts_per_turn 1",
    "talkative": "--acts_per_turn 8",
    "impatient": "--patience 0 --max_turns 8",
}


def train(folder: Path, user: str, seed: int, data_dir: str) -> None:
    flags = ["--data_dir", data_dir, "--seed", str(seed), "--report_to", "none", *USERS[user].split()]
    for record in sorted(folder.parent.glob(f"*-seed{seed}/imitation/imitation.json"))[:1]:
        if record.parents[1] != folder:
            flags += ["--skip_imitation", "--model_name_or_path", str(record.parent)]
    command = [sys.executable, RECIPES / "dialogue_ppo.py", "--config", RECIPES / "configs/dialogue_multiwoz.yaml"]
    subprocess.run([*map(str, command), "--output_dir", str(folder), "--overwrite_output_dir", *flags], check=True)


def row(folder: Path) -> list[object]:
    report = read_report(folder / REPORT_FILE)
    policies = (report["baselines"]["rules"], report["before"], report["after"], report["with_fallback"])
    cells = (f"{each['success_rate']:.3f} ({each['inform_precision']:.3f})" for each in policies)
    return [folder.name, *cells, f"{report['with_fallback']['fallback_rate']:.1%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir")
    parser.add_argument("--users", nargs="+", choices=USERS, default=list(USERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--output_dir", type=Path, default=Path("runs/multiwoz"))
    options = parser.parse_args()
    runs = {options.output_dir / f"{user}-seed{seed}": (user, seed) for user in options.users for seed in options.seeds}
    for folder, (user, seed) in runs.items():
        if not (folder / REPORT_FILE).exists():
            train(folder, user, seed, options.data_dir)
    header = ["run", "rules", "imitation", "PPO", "with fallback", "it stepped in"]
    print(Table("Success (inform precision) on the test goals", header, [row(folder) for folder in runs]))
