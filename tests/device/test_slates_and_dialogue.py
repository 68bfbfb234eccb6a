"""SlateQ and the dialogue recipe, on the pretend GPU."""

import pytest
import torch

from tests.dialogue.helpers import QUICK, SMALL, run_recipe, write_town
from tests.slateq.helpers import assert_same_weights, bait_logs, pet_logs, simulator, text_model, train
from tests.slateq.test_serving import ITEMS, USERS, run_rank
from tests.slateq.test_text import MODES
from trl_ext.dialogue import DialoguePolicy
from trl_ext.slateq import Ranker, best_slate


def trained(folder, **settings):
    run = train(folder, max_steps=2, **settings)
    assert run.model.device.type == "cuda"
    return run


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"replay": "prioritized", "n_step": 2}, {"exploration": "softmax"}])
def test_the_simulator_trains_evaluates_and_resumes(gpu, tmp_path, options):
    evaluated = {"eval_env": simulator(), "eval_episodes": 4}
    whole = trained(tmp_path / "a", env=simulator(), save_strategy="steps", save_steps=1, **evaluated, **options)
    resumed = trained(tmp_path / "b", env=simulator(), resume_from_checkpoint=f"{tmp_path}/a/checkpoint-1", **options)
    assert_same_weights(whole.model, resumed.model)
    assert whole.evaluate()["eval_mean_return"] > 0


@pytest.mark.parametrize(
    "options", [{"target": "sarsa"}, {"choice_fn": lambda seen: (torch.from_numpy(seen["item_mask"]).cuda() * 3.0, 1)}]
)
def test_logs_train_and_evaluate(gpu, tmp_path, options):
    metrics = trained(tmp_path, train_dataset=bait_logs(16), eval_dataset=bait_logs(8), **options).evaluate()
    assert metrics["eval_log_likelihood"] <= 0 < metrics["eval_ndcg"]


@pytest.mark.parametrize("mode", MODES)
def test_texts_train_and_rank(gpu, tmp_path, mode):
    ranker = trained(tmp_path, train_dataset=pet_logs(), **text_model(), **MODES[mode]).model
    slates = ranker.rank(["cats", "dogs"], [["more", "about dogs"], ["dogs", "cats"]], 2)
    assert slates.is_cpu and slates.sort().values.tolist() == [[0, 1], [0, 1]]


def test_serving_ranks_as_on_the_cpu(gpu, tmp_path, monkeypatch, capsys):
    trained(tmp_path, env=simulator()).save_model()
    on_cpu, there = Ranker.from_pretrained(tmp_path), Ranker.from_pretrained(tmp_path).cuda()
    mask = torch.ones(3, 6, dtype=torch.bool, device="cuda")
    for method in ("exact", "greedy", "top_k"):
        expected = on_cpu.rank(USERS, ITEMS, 2, method=method)
        assert torch.equal(there.rank(USERS.cuda(), ITEMS.cuda(), 2, mask=mask, method=method), expected)
    assert torch.equal(there.rank(list(USERS.cuda()), list(ITEMS.cuda()), 2), on_cpu.rank(USERS, ITEMS, 2))
    rows, before = [{"user_features": USERS[0].tolist(), "item_features": ITEMS[0].tolist()}], gpu.uploads.total()
    (line,) = run_rank(monkeypatch, capsys, tmp_path, rows, tmp_path / "rows.jsonl", "--slate_size", "2")
    assert line["indices"] == on_cpu.rank(USERS, ITEMS, 2)[0].tolist() and gpu.uploads.total() > before
    slate, _ = best_slate(torch.tensor([[2.0, 1, 1]], device="cuda"), [[0.8, 1, 1]], 2, [1.0], [0.0])
    assert slate.is_cuda and slate.tolist() == [[1, 2]]


@pytest.mark.slow
def test_the_dialogue_recipe_and_its_saved_policy(gpu, tmp_path):
    write_town(tmp_path)
    short = (
        "--max_steps",
        2,
        "--max_turns",
        2,
        "--max_eval_samples",
        2,
        "--imitation_max_epochs",
        1,
        "--imitation_batch_size",
        256,
    )
    assert run_recipe(tmp_path / "run", "--data_dir", tmp_path, *QUICK, *SMALL, *short)["steps"] == 2
    before, request = gpu.reads.total(), [["Inform", "Hotel", "Area", "north"]]
    expected = DialoguePolicy.from_pretrained(tmp_path / "run", tmp_path).respond(request)
    assert gpu.reads.total() == before > 0
    assert DialoguePolicy.from_pretrained(tmp_path / "run", tmp_path, device="cuda").respond(request) == expected
    assert gpu.reads.total() > before
