"""What a push or an export gives away. The Hub is a folder, and every file's bytes are searched."""

import copy
import json
import pickle
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import wandb
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests import processes, tiny
from tests.dialogue import helpers as dialogue
from tests.reward_training import helpers as labelled
from tests.scripts.recipes import QUICK, call, inputs, report
from tests.slateq import helpers as slateq
from trl_ext import PPOConfig
from trl_ext.dialogue import DialoguePolicy
from trl_ext.errors import UsageError
from trl_ext.models.critic import build_critic
from trl_ext.options.run import read_options
from trl_ext.publishing.cleaning import clean_settings
from trl_ext.rewards import ProcessRewardInstructor
from trl_ext.slateq import Ranker

TOKEN, OTHER_TOKEN = "DUMMY_HUB_TOKEN", "DUMMY_MODEL_TOKEN"
PUSH = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": TOKEN}
PUSH_FLAGS = ["--push_to_hub", "--hub_model_id", "me/model", "--hub_token", TOKEN]
EACH_STEP = {"save_strategy": "steps", "save_steps": 1}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json"}
ALWAYS = {"README.md", "training_config.json"}
MODEL = ALWAYS | TOKENIZER | {"config.json", "generation_config.json", "model.safetensors"}
ADAPTER = ALWAYS | TOKENIZER | {"adapter_config.json", "adapter_model.safetensors"}
RANKER = ALWAYS | {"config.json", "model.safetensors", "vocabularies.json", "modeling_slateq.py"}
CRITIC, REPORT = {"critic.safetensors"}, {"report.json"}


class Hub:
    """Keeps each commit's files as a folder in `commits`."""

    def __init__(self, folder):
        self.folder, self.commits, self.calls = folder, [], []

    def create_repo(self, name, **settings):
        self.created = settings
        return SimpleNamespace(repo_id=name)

    def upload_folder(self, *, folder_path, allow_patterns=None, ignore_patterns=None, **settings):
        commit = self.folder / str(len(self.commits))
        for name in filter_repo_objects(
            files(Path(folder_path)), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (commit / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(folder_path) / name, commit / name)
        self.commits.append(commit)
        self.calls.append(settings)
        return SimpleNamespace(done=lambda: True, commit=commit)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    mock = Hub(tmp_path_factory.mktemp("hub"))
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: mock)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # else PEFT looks its base model up when it saves
    return mock


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def holding(folder, *texts):
    return {name for name in files(folder) if any(str(text).encode() in (folder / name).read_bytes() for text in texts)}


def assert_equal_files(first, second, name="model.safetensors"):
    torch.testing.assert_close(load_file(first / name), load_file(second / name), rtol=0, atol=0)


def test_a_recipe_pushes_its_model_and_report_and_writes_no_token_anywhere(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    Path("private").mkdir()
    Path("private/pay.py").write_text("def pay(completions, **_):\n    return [len(each) for each in completions]\n")
    flags = [*inputs(Path("private"), "gpt2"), *QUICK, *PUSH_FLAGS, "--output_dir", tmp_path / "run"]
    flags += ["--critic_model_name_or_path", tmp_path / "private/gpt2", "--adv_estimator", "gae"]
    flags += ["--reward_funcs", "private/pay.py:pay", "--prompt_template", "yes no {document}", "--max_eval_samples", 2]
    flags += ["--model_init_kwargs", json.dumps({"token": OTHER_TOKEN}), "--report_to", "wandb", "tensorboard"]
    flags += ["--save_steps", 1, "--eval_strategy", "no", "--hub_always_push"]
    wandb.teardown()
    try:
        call("recipes/summarize_ppo.py", *flags)
    finally:
        wandb.teardown()
    run, last = tmp_path / "run", hub.commits[-1]
    assert [files(commit) for commit in hub.commits] == [MODEL | CRITIC, MODEL | CRITIC, MODEL | CRITIC | REPORT]
    assert {each["token"] for each in hub.calls} == {TOKEN} and not list(run.glob(".upload*"))
    assert holding(run / "wandb", "--hub_token") and holding(run / "runs", "model_init_kwargs")
    assert not holding(tmp_path, TOKEN, OTHER_TOKEN)
    assert not holding(hub.folder, TOKEN, OTHER_TOKEN, tmp_path, "private/", "rows.jsonl")
    assert holding(last, "yes no") == {"training_config.json", "README.md"}  # what tells how to prompt the model
    assert report(last)["after"] == report(run)["after"] and report(last)["config"]["reward_funcs"] == ["pay.py:pay"]
    assert f"{report(run)['after']['reward']:.4f}" in (last / "README.md").read_text()
    assert report(run)["config"]["train_file"] == "private/rows.jsonl"
    assert_equal_files(hub.commits[0], run / "checkpoint-1")
    for name in ("model.safetensors", "critic.safetensors"):
        assert_equal_files(last, run, name)
    assert build_critic(AutoModelForCausalLM.from_pretrained(last), "", str(last), False).kind == "model"
    assert PPOConfig.load(last).prompt_template == "yes no {document}"

    # Seen from another folder, "private/gpt2" looks like a Hub id. A run of the last release also stored the token.
    monkeypatch.chdir(run)
    for name in ("report.json", "training_config.json"):
        stored = json.loads((run / name).read_text())
        (stored.get("config") or stored["options"])["model_init_kwargs"]["token"] = TOKEN
        (run / name).write_text(json.dumps(stored))
    assert len(holding(run, TOKEN)) == 2 and TOKEN not in str(read_options(run))  # which a resume logs
    call("trl_ext/commands/export.py", "--model_name_or_path", run, "--output_dir", tmp_path / "exported")
    assert files(tmp_path / "exported") == MODEL | REPORT
    assert not holding(tmp_path / "exported", TOKEN, tmp_path, "private/", "rows.jsonl")


@pytest.mark.parametrize("name", ["default", "mine"])
def test_an_adapter_goes_without_the_path_of_its_base_which_the_run_keeps(tmp_path, hub, caplog, name):
    base = tiny.saved(tmp_path / "base", tiny.model())
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(base), tiny.lora(), adapter_name=name)
    trainer = tiny.trained(tmp_path / "run", policy, **PUSH, max_steps=1)
    trainer.save_model()
    (commit,), inside = hub.commits, "" if name == "default" else name
    assert {Path(each).name for each in files(commit)} == ADAPTER | CRITIC and not holding(commit, tmp_path)
    assert "the upload will not name it" in caplog.text and "PeftModel" in (commit / "README.md").read_text()
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), commit / inside)
    ids = torch.tensor([tiny.ids("a b")])
    torch.testing.assert_close(loaded(ids).logits, trainer.model.eval()(ids).logits)
    assert holding(tmp_path / "run" / inside, base) >= {"adapter_config.json"}


def test_a_push_by_hand_takes_trainers_arguments_and_none_of_the_folders_other_files(tmp_path, hub):
    policy = tiny.model()
    policy.name_or_path = policy.config.name_or_path = "openai-community/gpt2"
    trainer = tiny.trained(tmp_path, policy, given={"peft_config": tiny.lora()}, max_steps=1)
    for name in ("notes.txt", "vocab.txt", "train.py", "model-old.safetensors"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "report.json").write_text('{"format_version": 1, "steps": 7}')  # of other weights
    card = {"tags": "poems", "dataset_name": "me/poems", "license": "mit"}
    commit = trainer.push_to_hub("Mine", blocking=False, token=TOKEN, revision="v2", private=True, **card)
    commit = commit.result().commit
    assert files(commit) == ADAPTER | CRITIC and hub.created["private"] and hub.created["token"] == TOKEN
    assert hub.calls[0].items() >= {"commit_message": "Mine", "token": TOKEN, "revision": "v2"}.items()
    assert hub.calls[0]["delete_patterns"] == ["report.json"]
    header = ModelCard.load(commit / "README.md").data
    assert (header.base_model, header.datasets, header.license) == (policy.name_or_path, ["me/poems"], "mit")
    assert "poems" in header.tags and holding(commit, policy.name_or_path) == {"README.md", "adapter_config.json"}


def test_a_ranker_is_pushed_whole_without_the_path_of_its_text_model(tmp_path, hub):
    for part in slateq.text_model().values():
        part.save_pretrained(tmp_path / "bert")
    given = {"model": str(tmp_path / "bert"), "train_dataset": slateq.pet_logs()}
    trainer = slateq.train(tmp_path / "run", **given, **PUSH, **EACH_STEP, max_steps=1)
    (commit,) = hub.commits
    assert files(commit) == RANKER | TOKENIZER | {"baselines.json"} and not holding(commit, tmp_path, TOKEN)
    slateq.assert_same_weights(Ranker.from_pretrained(commit), trainer.model)


def test_a_rankers_history_is_saved_and_not_pushed(tmp_path, hub):
    rows = [row | {"time": time, "user_id": time} for time, row in enumerate(slateq.bait_logs())]
    slateq.train(tmp_path / "run", train_dataset=rows, **PUSH, **EACH_STEP, max_steps=1).push_to_hub()
    assert (tmp_path / "run" / "history.npz").is_file()
    assert [files(commit) for commit in hub.commits] == [RANKER | {"baselines.json"}] * 2


def test_a_models_own_code_goes_with_it(tmp_path, hub, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "modeling_own.py").write_text(
        "from transformers import GPT2LMHeadModel\n\n\nclass Own(GPT2LMHeadModel):\n    pass\n"
    )
    own = __import__("modeling_own").Own
    own.register_for_auto_class(AutoModel)
    tiny.trainer(tmp_path / "run", own(tiny.config("gpt2"))).push_to_hub()
    del sys.modules["modeling_own"]
    assert files(hub.commits[0]) == MODEL | CRITIC | {"modeling_own.py"}


@pytest.mark.parametrize(
    ("options", "commits"), [({}, 1), ({"hub_always_push": True}, 2), ({"hub_strategy": "end"}, 0)], ids=str
)
def test_a_slow_upload_holds_up_no_step_and_outlives_its_checkpoint(tmp_path, hub, options, commits):
    is_over, upload = threading.Event(), hub.upload_folder
    hub.upload_folder = lambda **settings: is_over.wait(60) and upload(**settings)
    last = tiny.LearnCallback()
    last.on_train_end = lambda *_, **__: is_over.set()
    tiny.trained(tmp_path, callbacks=[last], **PUSH, **EACH_STEP, save_total_limit=1, **options)
    assert [files(commit) for commit in hub.commits] == [MODEL | CRITIC] * commits


def test_a_refusing_hub_is_named_and_costs_no_training(tmp_path, hub, caplog):
    def refuse(*_, **__):
        raise RuntimeError("401 Unauthorized")

    hub.upload_folder = refuse
    trainer = tiny.trained(tmp_path, **PUSH, **EACH_STEP, max_steps=1)
    assert not list(tmp_path.glob(".upload*"))
    with pytest.raises(UsageError, match=r"(?s)me/model failed: 401.*The model is saved in") as refusal:
        trainer.push_to_hub()
    (kept,) = tmp_path.glob(".upload*")
    assert f"`hf upload me/model {kept} .`" in str(refusal.value) and files(kept) == MODEL | CRITIC
    assert "not uploaded, and training goes on: 401" in caplog.text
    assert (tmp_path / "model.safetensors").exists()
    hub.create_repo = refuse
    with pytest.raises(UsageError, match=r"(?s)cannot open its repository: 401.*HF_TOKEN"):
        tiny.trainer(tmp_path, **PUSH)


@pytest.mark.parametrize("strategy", ["checkpoint", "all_checkpoints"])
def test_a_strategy_that_uploads_checkpoints_is_refused(tmp_path, hub, strategy):
    with pytest.raises(UsageError, match=f'hub_strategy="{strategy}" would upload whole checkpoints'):
        PPOConfig(**PUSH, hub_strategy=strategy)
    args = tiny.arguments(tmp_path).set_push_to_hub("me/model", strategy=strategy)
    with pytest.raises(UsageError, match="whole checkpoints"):
        tiny.PPOTrainer(tiny.model(), tiny.cat_share, args, tiny.prompts(), processing_class=tiny.tokenizer())


def test_a_tracker_that_would_push_the_whole_folder_is_refused(monkeypatch):
    monkeypatch.setenv("WANDB_LOG_MODEL", "end")
    with pytest.raises(UsageError, match="With WANDB_LOG_MODEL set"):
        PPOConfig(**PUSH, report_to="wandb")


def test_a_pickled_config_holds_no_secret_and_a_copied_one_does():
    loading = {"token": OTHER_TOKEN, "proxies": {"https": f"http://me:{OTHER_TOKEN}@127.0.0.1:1"}, "dtype": "float32"}
    config = PPOConfig(**PUSH, model_init_kwargs=loading, chat_template_kwargs={"eos_token": "</s>"})
    assert b"DUMMY" not in pickle.dumps(config) + config.to_json_string().encode()
    assert config.to_dict()["model_init_kwargs"] == {"proxies": {"https": "http://127.0.0.1:1"}, "dtype": "float32"}
    assert config.to_dict()["chat_template_kwargs"] == {"eos_token": "</s>"}
    for twin in (copy.copy(config), copy.deepcopy(config)):
        assert (twin.hub_token, twin.model_init_kwargs["token"]) == (TOKEN, OTHER_TOKEN)


def test_paths_go_at_any_depth_and_words_that_look_like_them_stay(tmp_path):
    paths = {"vocab_file": "spiece.model", "source_spm": "/home/me/a.spm", "cache": "C:\\Users\\me", "of": "../models"}
    words = {"sep_token": "/a/", "system_prompt": "/no_think/", "base_model_name_or_path": "org/model"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"inner": [paths]} | words))
    clean_settings(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text()) == {"inner": [dict.fromkeys(paths)]} | words


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["slateq", *(pytest.param(name, marks=pytest.mark.matrix) for name in ("summarize-sft", "dialogue"))]
)
def test_the_other_recipes_push_once_they_have_their_report(tmp_path, hub, recipe):
    script, flags, expected = {
        "slateq": ("slateq_rank", ["--eval_episodes", 2, "--learning_starts", 16, "--max_steps", 1], RANKER),
        "summarize-sft": ("summarize_sft", [*inputs(tmp_path), *QUICK], MODEL),
        "dialogue": ("dialogue_ppo", [*dialogue.SMALL, *dialogue.QUICK], MODEL | CRITIC),
    }[recipe]
    flags += [*PUSH_FLAGS, "--hub_strategy", "end", "--report_to", "none", "--output_dir", tmp_path / "run"]
    call(f"recipes/{script}.py", *flags)
    (commit,) = hub.commits
    assert files(commit) == expected | REPORT and report(commit)["after"] == report(tmp_path / "run")["after"]
    assert not holding(commit, tmp_path, processes.ROOT) and not holding(tmp_path, TOKEN)
    load = {"slateq": Ranker, "summarize-sft": AutoTokenizer, "dialogue": DialoguePolicy}[recipe]
    assert f"{load.__name__}.from_pretrained('me/model')" in (commit / "README.md").read_text()
    load.from_pretrained(commit)


@pytest.mark.matrix
def test_a_pushed_reward_model_reads_texts_as_it_was_trained_to(tmp_path, hub):
    labelled.train(tmp_path, labelled.encoder(tmp_path / "base"), labelled.rows("spans"), "--max_steps", 4, *PUSH_FLAGS)
    commit = hub.commits[-1]
    assert files(commit) == MODEL - {"generation_config.json"} | REPORT and not holding(commit, tmp_path)
    assert "ProcessRewardInstructor('me/model')" in (commit / "README.md").read_text()
    pushed, kept = (ProcessRewardInstructor(str(each))(["a"], ["b cat"]) for each in (commit, tmp_path / "reward"))
    assert pushed == kept


@pytest.mark.matrix
def test_two_ranks_push_once(tmp_path):
    (tmp_path / "push.py").write_text(
        "import sys\nfrom pathlib import Path\nfrom unittest.mock import patch\n"
        "from tests.scripts.recipes import call\nfrom tests.training.test_uploads import Hub\n"
        f"hub = Hub(Path({str(tmp_path / 'hub')!r}) / __import__('os').environ['RANK'])\n"
        "with patch('transformers.trainer.hf_api', lambda: hub):\n    call('recipes/summarize_ppo.py', *sys.argv[1:])\n"
    )
    meeting = ["--main_process_ip", "127.0.0.1", "--main_process_port", processes.free_port()]
    flags = [*inputs(tmp_path), *QUICK, *PUSH_FLAGS, "--save_steps", 2, "--output_dir", tmp_path / "run"]
    processes.run("trl_ext/cli.py", "launch", "--num_processes", 2, *meeting, tmp_path / "push.py", *flags)
    assert [path.name for path in (tmp_path / "hub").iterdir()] == ["0"]
    assert files(tmp_path / "hub/0/1") - files(tmp_path / "hub/0/0") == REPORT
    assert_equal_files(tmp_path / "hub/0/1", tmp_path / "run")
