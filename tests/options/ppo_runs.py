"""Set-ups of `PPOTrainer` in which an option's effect is plain to see, and the ways to read it from a run."""

import json
import math
import os
import sys
from contextlib import ExitStack
from unittest.mock import Mock, patch

import torch
import transformers
from datasets import Dataset
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import grpo_trainer

from tests import tiny
from tests.options.table import Fresh, Run
from trl_ext.callbacks import LearnCallback
from trl_ext.ppo import Step
from trl_ext.rewards import Instructor

CHANCES = {"cat": 0.5, "dog": 0.3, "a": 0.15, "</s>": 0.05}
LONG, SHORT, CUT_OFF = "cat sat. dog ran. </s>", "dog </s>", "a b c d a"
SERVERS_LOGP = -3.0


def rows(*prompts):
    return Dataset.from_dict({"prompt": list(prompts) * (16 // len(prompts))})


def text(ids):
    return " ".join(tiny.WORDS[id_] for id_ in ids)


def die(_):
    """A policy that draws each token by `CHANCES`, whatever came before."""
    model = tiny.model("bart").requires_grad_(False)
    model.lm_head.weight.zero_()
    model.final_logits_bias[0] = torch.tensor([math.log(CHANCES[w]) if w in CHANCES else -1e3 for w in tiny.WORDS])
    return model.requires_grad_(True)


def experts(_):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.MixtralConfig(vocab_size=16, num_key_value_heads=2, num_local_experts=4, **sizes)
    return transformers.MixtralForCausalLM(config)


def with_own_code(folder):
    model = tiny.model()
    model.config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    path = tiny.saved(folder / "model", model)
    (folder / "model" / "own.py").write_text("import transformers\nclass Own(transformers.GPT2LMHeadModel): pass\n")
    return path


class OneAndMinusTwo(Instructor):
    def score_sentences(self, prompts, sentences, **columns):
        return [[1.0, -2.0][: len(row)] for row in sentences]


class ThreeTurns:
    def reset(self, seed, **row):
        self.turn = 0
        return "a"

    def step(self, text):
        self.turn += 1
        return Step("b c", 1.0, self.turn == 3)


def process_id(solution_str):
    return float(os.getpid())


def failing(solution_str):
    return {"dog": 1.0}[solution_str.strip()]


def _given(**arguments):
    return Fresh(lambda _: {"processing_class": tiny.tokenizer(chat=True)} | arguments)


PLAIN = {"max_steps": 1}
SAVED = PLAIN | {"policy": Fresh(lambda folder: tiny.saved(folder / "model", tiny.model()))}
DIE = PLAIN | {"policy": Fresh(die), "per_device_train_batch_size": 16, "max_completion_length": 3}
EVALUATED = DIE | {"learning_rate": 0.0, "eval_strategy": "steps", "given": _given(eval_dataset=tiny.prompts())}
SAMPLED = EVALUATED | {"eval_temperature": 1.0}
PROMPTED = PLAIN | {"data": rows("a b c d")}
EPISODES = PLAIN | {"rewards": None, "data": rows(""), "given": _given(environment_factory=ThreeTurns)}
# One rollout of three known completions, whose totals are -1, 1 and 1.
SCRIPTED = PLAIN | {"data": rows("a b"), "rewards": OneAndMinusTwo(), "given": tiny.scripted(LONG, SHORT, CUT_OFF)}
SCRIPTED |= {"per_device_train_batch_size": 3, "max_completion_length": 5, "optim": "sgd", "learning_rate": 0.1}
GROUP = SCRIPTED | {"adv_estimator": "grpo", "num_generations": 3}
# The second step learns from the first one's rollout again, or from a new one by a policy that has moved.
REUSED = SCRIPTED | {"max_steps": 2, "num_iterations": 2}
KL_REWARD = SCRIPTED | {"max_steps": 2, "use_kl_in_reward": True, "kl_coef": 0.5}
ADAPTIVE = KL_REWARD | {"kl_ctrl": "adaptive", "kl_horizon": 6, "max_steps": 3, "target_kl": 100.0}
KL_LOSS = REUSED | {"use_kl_loss": True, "kl_loss_coef": 0.5}
SYNCED = SCRIPTED | {"max_steps": 3, "use_kl_loss": True, "sync_ref_model": True, "ref_model_sync_steps": 1}
SYNCED |= {"ref_model_mixup_alpha": 1.0}
NLPO = DIE | {"nlpo_top_p": 0.4, "nlpo_min_tokens": 1}
LOGGED = SCRIPTED | {"log_completions": True}
VLLM = SCRIPTED | {"given": None, "use_vllm": True}
SERVER = VLLM | {"vllm_mode": "server"}


class _Watcher(LearnCallback):
    """Before each update of a scripted run, what the policy says by a plain forward pass."""

    def __init__(self):
        self.logps, self.entropies = [], []

    @torch.no_grad()
    def on_learn_on_batch(self, args, state, control, *, model, batch, result, **kwargs):
        ids = batch["completion_ids"]
        logits = model(torch.cat([batch["prompt_ids"], ids], 1)).logits[:, -ids.shape[1] - 1 : -1]
        policy = torch.distributions.Categorical(logits=logits)
        self.logps.append(policy.log_prob(ids))
        self.entropies.append(policy.entropy())


def _connect(self):
    self.vllm_client, self.llm = Mock(), Mock()
    self.vllm_client.get_server_info.return_value = {"model_config": {"logprobs_mode": "processed_logprobs"}}


def _generate(self, prompts, **_):
    completions = [tiny.ids(each) for each in (LONG, SHORT, CUT_OFF)]
    return prompts, completions, [[[SERVERS_LOGP]] * len(ids) for ids in completions], None, None


class PPORun(Run):
    """vLLM and the Hub are stand-ins."""

    def train(self, settings):
        self.watcher, self.hub = _Watcher(), Mock()
        callbacks = [self.watcher] if isinstance(settings.get("rewards"), Instructor) else []
        home = str(self.folder.parent / "home")
        with ExitStack() as stack:
            for stand_in in (
                patch.multiple(VLLMGeneration, _init_vllm=_connect, generate=_generate, sync_weights=Mock()),
                patch.multiple(grpo_trainer, create_repo=Mock(), DatasetCard=Mock(), CommitScheduler=self.hub),
                patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", home),
                patch.object(sys, "path", list(sys.path)),
                patch.dict(os.environ, dict.fromkeys(("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), home)),
            ):
                stack.enter_context(stand_in)
            if settings.get("report_to"):
                stack.callback(grpo_trainer.wandb.teardown)
                stack.callback(grpo_trainer.wandb.finish)
            trainer = tiny.trainer(self.folder, callbacks=callbacks, **settings)
            self._start = tiny.weights(trainer.model)
            trainer.train()
        self.batches, self.first, self.last = trainer.batches, trainer.batches[0], trainer.batches[-1]
        return trainer

    def texts(self, part="completion", step=0):
        batch = self.batches[step]
        return [text(ids[mask.bool()]) for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)]

    @property
    def words(self):
        return set(" ".join(self.texts()).split())

    def of(self, completion, key, step=0):
        return tiny.row_of(self.batches[step], completion, key)

    def total(self, completion):
        return sum(self.of(completion, "token_rewards"))

    def chance_of_cat(self):
        is_cat = (self.first["completion_ids"] == tiny.WORDS.index("cat")) & self.first["completion_mask"].bool()
        return self.first["old_per_token_logps"][is_cat].exp().mean()

    def moved(self, part=""):
        """How far the weights with `part` in their name moved in all; by default the policy's."""
        moves = [
            (weight - self._start[name]).flatten()
            for name, weight in tiny.weights(self.model, without_critic=not part).items()
            if part in name
        ]
        return torch.cat(moves).norm().item()

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    @property
    def predictions(self):
        return {row["prediction"].strip() for row in self.lines("predictions/eval-step-1.jsonl")}

    @property
    def predicted_words(self):
        return set(" ".join(self.predictions).split())

    @property
    def wandb_rows(self):
        return json.loads(next(self.folder.glob("wandb/*/files/media/table/completions*.json")).read_text())["data"]

    # The last update of a scripted run, token by token

    def mean(self, per_token, dim=None):
        mask = self.last["completion_mask"]
        return (per_token * mask).sum(dim) / mask.sum(dim)

    @property
    def logps(self):
        return self.watcher.logps[-1]

    @property
    def ratio(self):
        return (self.logps - self.last["old_per_token_logps"]).exp()

    @property
    def from_reference(self):
        return self.logps - self.last.get("ref_per_token_logps", self.logps)
