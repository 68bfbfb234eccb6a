"""Train on the first days of EB-NeRD's demo and rank the days after them, beside LightGBM's LambdaRank.

python benchmarks/slate_ebnerd.py behaviors.parquet runs/ebnerd
python benchmarks/slate_ebnerd.py behaviors.parquet runs/ebnerd-reading --reading_time
"""

import argparse
import subprocess
from bisect import bisect_left
from collections import defaultdict
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import torch

from trl_ext.evaluation.intervals import grouped_mean
from trl_ext.evaluation.report import Table, read_report
from trl_ext.slateq import Ranker, read_logs
from trl_ext.slateq.evaluation.orders import auc
from trl_ext.slateq.evaluation.scored_logs import ScoredLogs

DAY = 86_400
WINDOWS = (600, 3_600, 6 * 3_600, 2 * DAY)
COLUMNS = {
    "slate": "article_ids_inview",
    "clicked": "article_ids_clicked",
    "time": "impression_time",
    "user_categories": "device_type",
}


def features_by_hand(table: pd.DataFrame) -> np.ndarray:
    """24 for each impression, from earlier rows only. It shares no code with the ranker's."""
    views, clicks, rows = defaultdict[object, list[float]](list), defaultdict[object, list[float]](list), []
    for slate in table.itertuples():
        now, items = slate.seconds, []
        for item in slate.article_ids_inview:
            pair = (slate.user_id, item)
            seen, clicked, seen_by, clicked_by = (
                bisect_left(times[key], now) for key in (item, pair) for times in (views, clicks)
            )
            numbers: list[float] = []
            for window in WINDOWS:
                shown = seen - bisect_left(views[item], now - window)
                taken = clicked - bisect_left(clicks[item], now - window)
                numbers += [shown, taken, (taken + 0.5) / (shown + 5)]
            numbers += [now - views[item][0] if seen else 0, now - clicks[item][clicked - 1] if clicked else 7 * DAY]
            items.append([*numbers, seen_by, now - views[pair][seen_by - 1] if seen_by else 7 * DAY, clicked_by > 0])
        own = np.array(items, float)
        compared = own[:, [2, 5, 8, 3, 12]]
        of_the_slate = np.tile([len(own), slate.device_type], (len(own), 1))
        rows.append(np.hstack([own, compared - compared.mean(0), of_the_slate]))
        for times, listed in ((views, slate.article_ids_inview), (clicks, slate.article_ids_clicked)):
            for item in listed:
                times[item].append(now)
                times[slate.user_id, item].append(now)
    return np.vstack(rows)


def lambdarank_aucs(table: pd.DataFrame, is_train: np.ndarray) -> np.ndarray:
    features, sizes = features_by_hand(table), table.article_ids_inview.map(len).to_numpy()
    labels = np.concatenate(list(map(np.isin, table.article_ids_inview, table.article_ids_clicked)))
    trains, settings = is_train.repeat(sizes), {"objective": "lambdarank", "learning_rate": 0.05, "verbose": -1}
    trees = lightgbm.train(settings, lightgbm.Dataset(features[trains], labels[trains], group=sizes[is_train]), 300)
    shown = np.arange(sizes.max()) < sizes[~is_train, None]
    keys, clicks = np.full(shown.shape, -np.inf), np.zeros_like(shown)
    keys[shown], clicks[shown] = trees.predict(features[~trains]), labels[~trains]
    return auc(keys, clicks)


def predictions_of_the_rest(scored: ScoredLogs) -> Table:
    """How well each signal, rescaled on the other half of the sessions, predicts the discounted return from a slate."""
    logs, heads = scored.logs, scored.heads.of_items(torch.from_numpy(scored.logs.slate))
    total = logs.look_ahead(np.arange(len(logs)), np.bincount(logs.session).max(), 0.99)[1]
    q_value = (heads.q_values.numpy() * logs.clicks).sum(1) / logs.clicks.sum(1)
    signals = {"Q of the click": [q_value], "the immediate reward": [logs.reward], "both": [q_value, logs.reward]}
    rows = []
    for name, target in {"after this slate": total - logs.reward, "from this slate on": total}.items():
        errors = {}
        for signal, columns in signals.items():
            inputs, predicted = np.column_stack([np.ones(len(logs)), *columns]), np.zeros(len(logs))
            for half in (logs.session % 2 == 0, logs.session % 2 == 1):
                predicted[half] = inputs[half] @ np.linalg.lstsq(inputs[~half], target[~half])[0]
            errors[signal] = (predicted - target) ** 2 / target.var()
        gain = grouped_mean(errors["the immediate reward"] - errors["Q of the click"], logs.session)
        rows.append([name, *(1 - float(each.mean()) for each in errors.values()), gain.in_words()])
    return Table("Share of the variance explained", ["reading time", *signals, "Q less the reward"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--days", type=float, nargs=2, default=(5, 7), help="where training ends, and testing")
    parser.add_argument("--reading_time", action="store_true", help="as the reward, with 0 where it is missing")
    options = parser.parse_args()
    table, columns = pd.read_parquet(options.source), COLUMNS
    table["seconds"] = (table.impression_time - table.impression_time.min()).dt.total_seconds()
    if options.reading_time:
        table, columns = table.fillna({"next_read_time": 0}), columns | {"reward": "next_read_time"}
    table = table[table.seconds < options.days[1] * DAY]
    options.folder.mkdir(parents=True)
    train, test, run = (options.folder / name for name in ("train.parquet", "test.parquet", "run"))
    for path, kept in ((train, table.seconds < options.days[0] * DAY), (test, table.seconds >= options.days[0] * DAY)):
        table[kept].drop(columns="seconds").to_parquet(path, index=False)
    flags = ["--train_file", train, "--output_dir", run, "--report_to", "none", "--log_columns"]
    subprocess.run(["trl-ext", "slateq", *flags, *map("=".join, columns.items())], check=True)

    ranker, logs = Ranker.from_pretrained(run), read_logs(test, columns=columns)
    stale = ScoredLogs(ranker, logs, ranker.baselines, 256)
    ranker.observe(logs)
    scored = ScoredLogs(ranker, logs, ranker.baselines, 256)
    if options.reading_time:
        print(predictions_of_the_rest(scored))
        return
    served, unobserved = (
        auc(each.keys(ranker.serving, each.served(ranker.serving)), each.logs.clicks) for each in (scored, stale)
    )
    table = table.sort_values("seconds", kind="stable")
    is_train = (table.seconds < options.days[0] * DAY).to_numpy()
    rival = lambdarank_aucs(table, is_train)[table.index[~is_train].argsort()][logs.row_number]
    results = {"served": served, "served, without observe": unobserved, "LambdaRank": rival, "gain": served - rival}
    rows = [[name, grouped_mean(values, logs.session).in_words(".3f")] for name, values in results.items()]
    rows.append(["reported by the run", f"{read_report(run / 'report.json')['after']['auc']:.3f}"])
    print(Table(f"{len(logs)} later slates", ["order", "AUC"], rows))


if __name__ == "__main__":
    main()
