"""Time in logs: the split, what is known up to a moment, and keeping a ranker up to date."""

import random
from copy import deepcopy
from datetime import UTC, datetime
from unittest.mock import patch

import numpy as np
import pytest
import torch
from datasets import Dataset

from tests.slateq.helpers import bait_logs, make_trainer, train
from tests.slateq.test_logs import read, write
from tests.slateq.test_serving import run_rank
from trl_ext.errors import UsageError
from trl_ext.slateq import Ranker, read_logs
from trl_ext.slateq.evaluation.scored_logs import ScoredLogs
from trl_ext.slateq.model.history import HISTORY_FILE, SUMMARY_SIZE
from trl_ext.slateq.model.observations import select_rows, to_observation

MOMENT = datetime(2024, 5, 21, 18, 30, tzinfo=UTC)


def news(start, end):
    """An item lives for 200 slates. Every fourth is a hit, which only its clicks reveal. Two slates share a time."""
    draw, rows = random.Random(start), []
    for n in range(start, end):
        shown = draw.sample(range(n // 20, n // 20 + 10), draw.randint(3, 6))
        clicked = max(shown, key=lambda item: (item % 4 == 0) + 1.2 * draw.random())
        rows.append({"session_id": n // 2, "user_id": n // 2 % 9, "time": n // 2, "slate": shown, "clicked": [clicked]})
    return rows


def logs_of(rows):
    return read_logs(Dataset.from_list(rows))


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    rows = news(0, 1200)
    trainer = train(tmp_path_factory.mktemp("news"), train_dataset=random.Random(0).sample(rows, len(rows)))
    trainer.save_model()
    return trainer


@pytest.fixture
def ranker(trainer):
    return Ranker.from_pretrained(trainer.args.output_dir)


def scores_at(ranker, time, items=range(58, 72)):
    seen = to_observation({"user_id": [3], "item_ids": [list(items)], "time": [time]})
    heads = ranker.score(ranker.with_history(seen, None))
    return torch.cat([ranker.served_scores(seen).log_weights, heads.log_weights, heads.q_values])


@pytest.mark.parametrize("column", ["time", "step"])
@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "written", ["2024-05-21 18:30:00", "2024-05-21T20:30:00+02:00", "2024/05/21 18:30", "2024-05-21 18:30:00.000 UTC"]
)
def test_a_date_time_reads_as_logs_write_it_and_orders_a_session(tmp_path, column, ending, written):
    rows = [{"session_id": 1, column: when, "slate": [1], "clicks": [0]} for when in (written, "2024-05-21")]
    logs = read_logs(write(rows, tmp_path / f"logs.{ending}"))
    assert logs.row_number.tolist() == [1, 0]
    assert column == "step" or logs.observation["time"][1] == MOMENT.timestamp()


@pytest.mark.parametrize("time", [MOMENT, MOMENT.replace(tzinfo=None), MOMENT.timestamp(), "1716316200"])
def test_a_typed_column_gives_the_same_seconds(time):
    assert read({"time": time, "slate": [1], "clicks": [0]}).observation["time"].tolist() == [1716316200]


@pytest.mark.parametrize("time", ["05/06/2024 10:00", "soon", "nan", "", True])
def test_a_time_that_is_missing_or_ambiguous_is_refused(time):
    with pytest.raises(UsageError, match=r'row 0 .*"time" (holds|is empty)'):
        read({"time": time, "slate": [1], "clicks": [0]})


def test_impressions_of_one_session_and_time_form_a_slate():
    rows = [{"session_id": 1, "time": time, "item_id": n, "click": 0} for n, time in enumerate([9, 5, 9])]
    assert read(*rows).observation["item_ids"].tolist() == [["1", ""], ["0", "2"]]


def test_training_then_deciding_then_reporting_follow_each_other_in_time(trainer):
    parts = trainer.train_dataset, trainer._logs.deciding, trainer.eval_dataset
    times = [(each.observation["time"].min(), each.observation["time"].max()) for each in parts]
    assert times == [(0, 479), (480, 539), (540, 599)]


def test_a_session_that_the_split_cuts_has_not_ended():
    earlier, later = logs_of([{"session_id": 1, "time": n, "slate": [1], "clicks": [0]} for n in range(4)]).split(0.5)
    assert (earlier.next_row.tolist(), earlier.terminated.tolist()) == ([1, -1], [False, False])
    assert (later.next_row.tolist(), later.terminated.tolist()) == ([1, -1], [False, True])


@pytest.mark.parametrize("cells", [{}, {"time": "2024-05-21"}], ids=["no time", "time stands still"])
def test_without_times_the_end_of_the_file_is_held_out(tmp_path, cells):
    trainer = make_trainer(tmp_path, train_dataset=[row | cells for row in bait_logs(200)])
    assert set(trainer.eval_dataset.session) == set(range(180, 200))
    assert not trainer.model.config.time_scales


def test_the_summary_by_hand():
    rows = [
        {"time": 0, "user_id": "u", "slate": ["a", "b"], "rewards": [9, 0]},  # too long ago
        {"time": 70, "user_id": "u", "slate": ["a", "b"], "rewards": [6, 0]},
        {"time": 96, "user_id": "v", "slate": ["a", "b", "c", "d"], "rewards": [2, 0, 0, 0]},
        {"time": 99, "user_id": "v", "slate": ["a", "b"], "rewards": [0, 1]},
        {"time": 100, "user_id": "u", "slate": ["a"], "rewards": [5]},  # not before the request
    ]
    seen = to_observation({"user_id": ["u"], "item_ids": [["a", "new"]], "time": [100]})
    known, new = logs_of(rows).history().features(seen, [2, 3, 4, 5, 10, 40])[:, :SUMMARY_SIZE]
    of_the_user = [np.log(16), np.arcsinh(6), 0, np.log(2)]
    of_a = [*np.log([1.5 / 1.25, 0.5 / 1.0, 2, 16, 3, 16, 2]), np.arcsinh(4)]
    assert known.tolist() == pytest.approx([*of_a, *of_the_user])
    assert new.tolist() == pytest.approx([0, 0, 0, 0, np.log(21), np.log(21), 0, 0, *of_the_user])


@pytest.mark.parametrize("seed", range(12))
def test_no_row_at_or_after_a_moment_changes_a_score_at_that_moment(ranker, seed):
    draw, rows = random.Random(seed), news(1200, 1400)
    moment = draw.choice(rows[20:-20])["time"]
    past, future = ([row for row in rows if (row["time"] >= moment) == side] for side in (False, True))
    changed = []
    for row in draw.sample(future, draw.randint(1, len(future))):
        shown = draw.sample(range(50, 90), 8)
        time, user = draw.choice([moment, moment + 150 * draw.random()]), draw.randrange(20)
        changed.append(row | {"time": time, "user_id": user, "slate": shown, "rewards": [draw.random()] * 8})
        changed[-1]["clicked"] = shown[:3]

    def after(rows):
        copy = deepcopy(ranker)
        copy.observe(Dataset.from_list(rows))
        return scores_at(copy, moment)

    paid = [row | {"rewards": [float(item in row["clicked"]) for item in row["slate"]]} for row in past]
    assert torch.equal(after(past + future), after(past))
    assert torch.equal(after(draw.sample(paid + changed, len(paid + changed))), after(past))
    assert not torch.equal(after(past[:-2]), after(past))


def test_training_evaluation_and_serving_read_the_same_numbers(trainer, ranker):
    logs = trainer.eval_dataset
    trained_on = logs.observation["item_history"][:]
    evaluated = ScoredLogs(trainer.model, logs, None, 7).logs.observation["item_history"]
    ranker.history = logs_of(news(0, 1200)).history()
    request = {key: part for key, part in select_rows(logs.observation, [5]).items() if key != "item_history"}
    served = ranker.with_history(request, None)["item_history"][0]
    assert np.array_equal(trained_on, evaluated)
    assert np.array_equal(served, trained_on[5, : len(served)])


def test_new_items_are_ranked_by_their_recent_clicks_as_the_run_reported(trainer, ranker):
    reported, later = trainer.measure(), trainer.measure(Dataset.from_list(news(1200, 2000)))
    assert later["auc"] > 0.7 > 0.56 > later["most_clicked_auc"]
    assert later["auc"] == pytest.approx(reported["auc"], abs=0.08)
    assert later["recent_auc"] > 0.7
    assert ranker.rank([3], [[97, 96, 95]], 1).item() == 0  # all are unknown
    ranker.observe(Dataset.from_list(news(1200, 1900)))
    assert ranker.rank([3], [[97, 96, 95]], 1).item() == 1


def test_the_history_is_bounded_saved_and_counts_a_row_once(ranker, tmp_path):
    whole, sizes = deepcopy(ranker), []
    for start in range(1200, 3200, 200):
        ranker.observe(logs_of(news(start, start + 200)))
        whole.history = whole.history.merged(logs_of(news(start, start + 200)).history())
        sizes.append((len(ranker.history.time), len(ranker.history.item_ids)))
    assert (np.array(sizes[-1]) < 1.1 * np.array(sizes[1])).all()
    ranker.observe(logs_of(news(3000, 3200)))
    ranker.save_pretrained(tmp_path)
    for each in (ranker, Ranker.from_pretrained(tmp_path)):
        assert torch.equal(scores_at(each, 1600, range(150, 170)), scores_at(whole, 1600, range(150, 170)))


def test_a_ranker_that_is_not_kept_up_to_date_goes_by_what_it_last_knew(ranker):
    assert ranker.rank([3], [[61, 60, 59]], 1).item() == 1
    with pytest.warns(UserWarning, match="history ends long before"):
        assert torch.equal(scores_at(ranker, 10**4), scores_at(ranker, 10**9))
        assert ranker.rank([3], [[61, 60, 59]], 1, time=MOMENT).item() == 1


def test_rank_with_a_history_file(trainer, monkeypatch, capsys, tmp_path):
    renamed = [{"when": row.pop("time"), "taken": row.pop("clicked")} | row for row in news(1200, 1900)]
    flags = ["--history_file", str(write(renamed, tmp_path / "new.csv")), "--log_columns", "time=when", "clicked=taken"]
    requests = [{"user_id": 3, "when": when, "candidates": [97, 96, 95]} for when in (650, 950)]
    before, after = run_rank(monkeypatch, capsys, trainer.args.output_dir, requests, tmp_path / "in.jsonl", *flags)
    assert before["slate"] == ["97", "96", "95"]
    assert after["slate"][0] == "96"


def test_the_history_stays_out_of_a_push_and_a_ranker_loads_without_it(ranker, tmp_path, caplog):
    with patch("transformers.utils.hub.PushToHubMixin.push_to_hub", lambda self, _: self.save_pretrained(tmp_path)):
        ranker.push_to_hub("me/news")
    assert not (tmp_path / HISTORY_FILE).exists()
    pushed = Ranker.from_pretrained(tmp_path)
    assert "without its history" in caplog.text and len(ranker.history.time)
    assert pushed.rank([3], [[61, 60, 59]], 3).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("kept", [0, 100])
def test_a_history_that_was_cut_short_is_refused_with_its_own_way_out(ranker, tmp_path, kept):
    ranker.save_pretrained(tmp_path)
    path = tmp_path / HISTORY_FILE
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UsageError, match=r"history.npz is damaged .* Delete it"):
        Ranker.from_pretrained(tmp_path)


def test_what_needs_times_is_refused_without_them(ranker, tmp_path):
    untimed = [{name: cell for name, cell in row.items() if name != "time"} for row in news(0, 10)]
    with pytest.raises(UsageError, match='has no "time"'):
        ranker.observe(logs_of(untimed))
    with pytest.raises(UsageError, match='has no "time"'):
        make_trainer(tmp_path, train_dataset=news(0, 10), eval_dataset=untimed)
    plain = make_trainer(tmp_path, train_dataset=untimed).model
    with pytest.raises(UsageError, match="keeps no history"):
        plain.observe(logs_of(news(0, 10)))
    with pytest.raises(UsageError, match="keeps no history"):
        plain.rank([1], [[1, 2]], 1, time=5)


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_only_the_named_columns_are_read_as_categories(tmp_path, ending):
    row = {"slate": [1, 2], "clicks": [0, 1], "paid": True, "age": None, "topic": ["a", "b"], "secret": 5}
    path = write([row, row | {"age": 30.0}], tmp_path / f"logs.{ending}")
    seen = read_logs(path, columns={"user_categories": "paid,age", "item_categories": "topic"}).padded().observation
    assert seen.keys() == {"user_categories", "item_categories", "item_ids", "item_mask"}
    assert seen["user_categories"].tolist() == [["true", ""], ["true", "30"]]
    assert seen["item_categories"][0].tolist() == [["a"], ["b"]]


@pytest.mark.slow
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("key", ["user_categories", "user_clicks"])
def test_a_category_or_an_earlier_click_decides_between_items_never_seen(tmp_path, key, timed):
    rows = []
    for n in range(600):
        likes, topics = ["cats", "dogs"][n % 2], ["cats", "dogs"][:: 1 if n % 3 else -1]
        row = {
            key: likes,
            "slate": [2 * n, 2 * n + 1],
            "item_categories": topics,
            "clicks": [t == likes for t in topics],
        }
        rows.append(row | ({"time": n} if timed else {}))
    ranker = train(tmp_path, train_dataset=rows, max_steps=60, learning_rate=0.05).model
    candidates = {"item_ids": [["x", "y"]] * 2, "item_categories": [[["cats"], ["dogs"]]] * 2}
    assert ranker.rank({key: [["cats"], ["dogs"]]}, candidates, 1).tolist() == [[0], [1]]
    with pytest.raises(UsageError, match=f'Pass them by name: {{"{key}"'):
        ranker.rank(["ann", "bo"], candidates, 1)


def test_a_mistyped_time_is_refused_and_the_history_stands(ranker, tmp_path):
    rows, held = news(1200, 1700), len(ranker.history.time)
    rows[7] |= {"session_id": -1, "time": 10**6}
    with pytest.raises(UsageError, match="far later than all others: 1000000, against 8"):
        ranker.observe(logs_of(rows))
    with pytest.raises(UsageError, match="far later than all others"):
        make_trainer(tmp_path, train_dataset=rows)
    assert len(ranker.history.time) == held
    ranker.observe(logs_of([row | {"time": row["time"] + 10**6} for row in rows[:4]]))  # after a pause
    assert ranker.history.time.max() > 10**6


def test_milliseconds_are_refused_and_a_request_before_the_history_is_warned_of(ranker):
    def dated(unit):
        return logs_of([row | {"time": (row["time"] + 1_700_000_000) * unit} for row in news(1200, 1300)])

    with pytest.warns(UserWarning, match="history begins after this request"):
        scores_at(ranker, 3)
    ranker.observe(dated(1))
    for call in (lambda: ranker.observe(dated(1000)), lambda: scores_at(ranker, 1.7e12)):
        with pytest.raises(UsageError, match="looks like milliseconds"):
            call()


def test_rank_says_when_requests_have_no_time(trainer, monkeypatch, capsys, caplog, tmp_path):
    run_rank(
        monkeypatch, capsys, trainer.args.output_dir, [{"user_id": 3, "candidates": [1, 2, 3]}], tmp_path / "in.jsonl"
    )
    assert 'has no "time", so each request sees the whole history' in caplog.text


def test_saving_does_not_push_half_a_ranker(ranker, tmp_path):
    with pytest.raises(UsageError, match="push_to_hub"):
        ranker.save_pretrained(tmp_path, push_to_hub=True)


@pytest.mark.parametrize(("left_out", "count"), [("", 1), ("user_id", 1), ("session_id", 1), ("user_id session_id", 2)])
def test_a_row_that_one_call_repeats_counts_once_if_it_has_an_owner(ranker, left_out, count):
    rows = [{key: cell for key, cell in row.items() if key not in left_out.split()} for row in news(1200, 1240)]
    ranker.observe(logs_of(rows + rows))
    assert (ranker.history.time >= 600).sum() == count * sum(len(row["slate"]) for row in rows)


def test_a_saved_ranker_remembers_the_names_of_its_columns(tmp_path):
    def renamed(rows):
        return Dataset.from_list(rows).rename_columns({"time": "when", "clicked": "taken"})

    logs = read_logs(renamed(news(0, 200)), columns={"time": "when", "clicked": "taken"})
    make_trainer(tmp_path / "run", train_dataset=logs).model.save_pretrained(tmp_path / "saved")
    ranker = Ranker.from_pretrained(tmp_path / "saved")
    for rows in (renamed(news(200, 220)), Dataset.from_list(news(220, 240))):  # the schema's own names work too
        ranker.observe(rows)
    assert ranker.history.click[ranker.history.time >= 100].sum() == 40
