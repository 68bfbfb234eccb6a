import json
import shutil
import sys

import pytest
import torch
from transformers import AutoModel

from tests.slateq.helpers import assert_same_weights, bait_logs, make_trainer, simulator, train
from trl_ext.commands import rank
from trl_ext.errors import UsageError
from trl_ext.slateq import Ranker, best_slate
from trl_ext.slateq.model.observations import to_observation
from trl_ext.slateq.model.scores import Scores
from trl_ext.slateq.slates import METHODS

USERS, ITEMS = torch.linspace(-1, 1, 60).view(3, 20), torch.eye(20)[:18].view(3, 6, 20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker")
    train(folder, env=simulator(), position_bias=False).save_model()
    return folder


@pytest.fixture(scope="module")
def ranker(folder):
    return Ranker.from_pretrained(folder)


def run_rank(monkeypatch, capsys, model, rows, path, *flags):
    path.write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(sys, "argv", ["rank", "--model_name_or_path", str(model), "--input_file", str(path), *flags])
    capsys.readouterr()
    rank.main()
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_rank_gives_the_best_slate_under_the_heads(ranker):
    scores = ranker.score(to_observation({"user_features": USERS, "item_features": ITEMS}))
    expected, _ = best_slate(scores.log_weights.exp(), scores.q_values, 4, torch.ones(3), scores.null_q)
    assert torch.equal(ranker.rank(USERS.double(), ITEMS.numpy(), 4), expected)


def test_best_slate_takes_arrays_and_lists():
    weights, q_values = torch.tensor([[2.0, 1, 1]]).numpy(), [[0.8, 1, 1]]
    indices, value = best_slate(weights, q_values, 2, [1.0], [0.0])
    assert (indices.tolist(), value.item()) == ([[1, 2]], pytest.approx(2 / 3))
    with pytest.raises(UsageError, match="null_q is None"):
        best_slate(weights, q_values, 2, [1.0], None)


def test_logs_in_which_every_slate_is_worth_the_same_get_a_warning(tmp_path, caplog):
    rows = [{"slate": ["a", "b"], "clicks": [1, 0]}] * 4
    make_trainer(tmp_path, train_dataset=[*rows, {"slate": ["a", "b"], "clicks": [0, 0]}], serve="value")
    make_trainer(tmp_path, train_dataset=rows)
    assert "arbitrary" not in caplog.text
    make_trainer(tmp_path, train_dataset=rows, serve="value")
    assert "arbitrary" in caplog.text


def test_padding_changes_no_slate(ranker):
    mask = torch.arange(6) < torch.tensor([[6], [2], [4]])
    ragged = [items[keep] for items, keep in zip(ITEMS, mask, strict=True)]
    alone = torch.cat([ranker.rank(user[None], items[None], 2) for user, items in zip(USERS, ragged, strict=True)])
    assert torch.equal(ranker.rank(USERS, ragged, 2), alone)
    assert torch.equal(ranker.rank(USERS, ITEMS.where(mask[..., None], torch.nan), 2, mask=mask), alone)


def test_the_auto_class_loads_it_whole(folder, ranker):
    assert_same_weights(AutoModel.from_pretrained(folder), ranker)
    assert not list(folder.glob("*.bin"))


def test_a_ranker_can_be_trained_further(tmp_path, folder, ranker):
    further = train(tmp_path, model=Ranker.from_pretrained(folder), env=simulator(), learning_rate=1e-5).model
    assert_same_weights(further, ranker, 1e-3)
    assert not torch.equal(further.q_head.user_terms.bias, ranker.q_head.user_terms.bias)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((USERS, ITEMS, None), "slate_size=None is no number of items"),
        ((USERS, ITEMS, 7), "the slate is larger than the candidates"),
        ((USERS, [ITEMS[0], ITEMS[1, :1], ITEMS[2]], 2), "row 1, the slate is larger"),
        ((USERS.index_fill(0, torch.tensor(2), torch.nan), ITEMS, 2), "row 2, user_features holds NaN"),
        ((USERS[:, :5], ITEMS, 2), "has 5 numbers, and this ranker was trained on 20"),
        ((USERS[:2], ITEMS, 2), "differ in their number of rows"),
        ((USERS[0], ITEMS, 2), r"Pass \(batch, features\)"),
        ((["a"], [["b"]], 1), "must hold numbers"),
        ((None, ITEMS, 1), "trained with user_features"),
        ((USERS, {"item_feature": ITEMS}, 1), 'Did you mean "item_features"'),
    ],
)
def test_bad_requests_are_refused(ranker, arguments, message):
    with pytest.raises(UsageError, match=message):
        ranker.rank(*arguments)


def test_unseen_and_rare_ids_share_one_embedding(tmp_path):
    rows = [{"user_id": "u", "slate": ["often", f"once {number}"], "clicks": [1, 0]} for number in range(4)]
    train(tmp_path, train_dataset=rows).save_model()
    request = to_observation({"user_id": ["new"], "item_ids": [["often", "once 1", "never"]]})
    often, once, never = Ranker.from_pretrained(tmp_path).score(request).log_weights[0]
    assert often > once == never


@pytest.mark.parametrize("method", METHODS)
def test_an_item_that_the_logs_never_show_is_chosen_last(method):
    scores = Scores(
        q_values=torch.tensor([[10.0, 9, 50]]),
        null_q=torch.tensor([8.0]),
        log_weights=torch.tensor([[0.0, -2, -2]]),
        null_log_weight=torch.zeros(1),
        position_bias=torch.zeros(1),
        mask=torch.tensor([[True, True, True]]),
        supported=torch.tensor([[True, True, False]]),
        shown_logits=torch.zeros(1, 3),
    )
    assert scores.choose(torch.ones(1, 2, dtype=torch.bool), method).tolist() == [[0, 1]]


@pytest.fixture(scope="module")
def folder_of_ids(tmp_path_factory):
    """Its logs have stray spaces. Each query has its own favourite item."""
    rows = [
        {"query": query, "slate": slate, "clicks": [int(item == liked) for item in slate]}
        for query, liked in ((" cats ", "a "), ("big\xa0dogs", " b"))
        for slate in (["a "], [" b"])
    ]
    folder = tmp_path_factory.mktemp("ids")
    train(folder, train_dataset=rows, max_steps=30, id_penalty=0.0, learning_rate=0.05).save_model()
    return folder


def test_ids_and_queries_are_known_as_the_logs_spelled_them(folder_of_ids):
    slates = Ranker.from_pretrained(folder_of_ids).rank([" cats ", "big\xa0dogs"], [[" b", "a "], ["a ", " b"]], 1)
    assert slates.tolist() == [[1], [1]]


def test_the_command_warns_of_ids_that_the_file_lacks(tmp_path, monkeypatch, capsys, caplog, folder_of_ids):
    run_rank(monkeypatch, capsys, folder_of_ids, [{"search": "cats", "candidates": ["a", "b"]}], tmp_path / "in.jsonl")
    assert "reads query, which" in caplog.text


def test_a_saved_ranker_is_not_taken_for_a_text_model(tmp_path, folder):
    with pytest.raises(UsageError, match="holds a ranker, not a text model"):
        train(tmp_path, model=folder, env=simulator(wordings="train"))


def test_a_supplied_choice_model_must_be_supplied_again(tmp_path):
    def likes_the_last(observation):
        return torch.tensor([-50.0, 0]).expand(len(observation["item_mask"]), 2), 0.0

    train(tmp_path, train_dataset=bait_logs(), choice_fn=likes_the_last).save_model()
    with pytest.raises(UsageError, match="Pass choice_fn= again"):
        Ranker.from_pretrained(tmp_path)
    ranker = Ranker.from_pretrained(tmp_path, choice_fn=likes_the_last)
    scores = ranker.score(to_observation({"user_features": [[0]], "item_ids": [["bait", "keeper"]]}))
    assert scores.click_probabilities(torch.tensor([[0, 1]]))[0].tolist() == pytest.approx([0, 0.5])


def test_a_folder_without_a_ranker_or_from_a_later_release_is_refused(tmp_path, ranker):
    with pytest.raises(UsageError, match="holds no ranker"):
        Ranker.from_pretrained(tmp_path)
    ranker.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    with pytest.raises(UsageError, match="format version 4"):
        Ranker.from_pretrained(tmp_path)


def test_the_command_ranks_a_file_as_the_method_does(tmp_path, monkeypatch, capsys, folder, ranker):
    rows = [
        {"user_features": user.tolist(), "item_features": items[[0, *range(6)]].tolist(), "candidates": list("aabcdef")}
        for user, items in zip(USERS, ITEMS, strict=True)
    ]
    lines = run_rank(monkeypatch, capsys, folder, rows, tmp_path / "in.jsonl", "--slate_size", "2", "--batch_size", "2")
    expected = [["abcdef"[place] for place in slate] for slate in ranker.rank(USERS, ITEMS, 2)]
    assert [line["slate"] for line in lines] == expected
    assert [["aabcdef"[place] for place in line["indices"]] for line in lines] == expected
    with pytest.raises(UsageError, match=r"row 0 .* slate of 7 is larger than its 6 candidates"):
        run_rank(monkeypatch, capsys, folder, rows, tmp_path / "in.jsonl", "--slate_size", "7")


def test_the_command_orders_whole_rows_into_a_new_file(tmp_path, monkeypatch, capsys, folder):
    rows = [{"user_features": USERS[0].tolist(), "item_features": ITEMS[0, :count].tolist()} for count in (3, 1)]
    arguments = (monkeypatch, capsys, folder, rows, tmp_path / "in.jsonl", "--output_file", str(tmp_path / "out.jsonl"))
    run_rank(*arguments)
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [sorted(line["indices"]) for line in lines] == [[0, 1, 2], [0]]
    with pytest.raises(UsageError, match="exists"):
        run_rank(*arguments)


def test_rank_knows_the_runs_names_for_columns_where_a_file_has_them(tmp_path, monkeypatch, capsys, folder):
    run = shutil.copytree(folder, tmp_path / "run")
    config = {"log_columns": ["user_features=taste", "clicks=taps"]}
    (run / "report.json").write_text(json.dumps({"format_version": 1, "config": config}))
    rows = ({name: USERS[0].tolist(), "item_features": ITEMS[0].tolist()} for name in ("taste", "user_features"))
    own, standard = (run_rank(monkeypatch, capsys, run, [row], tmp_path / "users.jsonl") for row in rows)
    assert own == standard and len(own[0]["indices"]) == 6
