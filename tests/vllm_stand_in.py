"""A stand-in for vLLM, below TRL's `VLLMGeneration` and `VLLMClient`, whose own code runs. It opens no socket.

It samples from a tiny Llama of its own, and fails where vLLM would fail or write nonsense.
"""

import json
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from packaging.version import Version
from trl.generation import vllm_client, vllm_generation
from trl.trainer import grpo_trainer

from tests import tiny
from trl_ext.models.internals import unpartitioned_loading

# The names of the fields of two of vLLM's classes. `test_real_vllm.py` holds them to an installed vLLM.
FIELDS = json.loads((Path(__file__).parent / "fixtures" / "vllm_fields.json").read_text())


def sampling_params(**given):
    assert given.keys() <= {*FIELDS["SamplingParams"].split()}, given
    assert len(given.get("stop", ())) <= 4 and given.get("min_tokens", 0) <= given["max_tokens"]
    assert all(type(token) is int for token in (*given.get("logit_bias", ()), *given.get("stop_token_ids", ())))
    return given


class Engine:
    """`vllm.LLM`. `events` lists what it was asked, and `requests` each call's prompts and parameters."""

    def __init__(self, seed=0, max_model_len=None, **_):
        self.max_model_len = max_model_len
        with unpartitioned_loading():
            self.model = tiny.model("llama", seed=99).requires_grad_(False)
        np.random.seed(seed)  # vLLM seeds the whole process
        torch.manual_seed(seed)
        self.events, self.requests, self.loaded, self.written = [], [], [], []
        self.asleep, self.is_cache_stale = set(), False
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self, reload_weights=self.reload_weights))
        executor = SimpleNamespace(driver_worker=runner)
        self.llm_engine = SimpleNamespace(model_executor=executor, reset_encoder_cache=lambda: None)

    def sleep(self, level):
        assert level == 2 and not self.asleep
        for weight in self.model.parameters():
            weight.fill_(torch.nan)
        self.asleep = {"weights", "kv_cache"}
        self.events.append("sleep")

    def wake_up(self, tags):
        (tag,) = tags
        self.asleep.remove(tag)
        self.events.append(f"wake {tag}")

    def load_weights(self, weights):
        assert "weights" not in self.asleep
        for name, weight in weights:
            self.model.get_parameter(name).data.copy_(weight)
            self.loaded.append(name)
        self.is_cache_stale = True

    def reload_weights(self, weights_iterator, is_checkpoint_format):
        self.load_weights(weights_iterator)

    def reset_prefix_cache(self):
        self.is_cache_stale = False
        self.events.append("sync")

    def generate(self, prompts, sampling_params, **_):
        assert not self.asleep and not self.is_cache_stale
        prompts = [prompt["prompt_token_ids"] for prompt in prompts]
        self.events.append("generate")
        self.requests.append((prompts, sampling_params))
        return [
            SimpleNamespace(
                prompt_token_ids=prompt,
                outputs=[self._complete(prompt, sampling_params) for _ in range(sampling_params["n"])],
            )
            for prompt in prompts
        ]

    def _complete(self, prompt, params):
        random = np.random.default_rng(np.random.randint(2**31))  # as vLLM seeds a request
        stops = [*params.get("stop_token_ids", ()), *([] if params.get("ignore_eos") else [tiny.EOS])]
        ids, logprobs, candidates = [], [], []
        while len(ids) < params["max_tokens"] and not (ids and ids[-1] in stops):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1].double()
            for token, bias in params.get("logit_bias", {}).items():
                logits[token] += bias
            if allowed := params.get("allowed_token_ids"):
                logits[[token for token in range(len(logits)) if token not in allowed]] = -torch.inf
            if len(ids) < params.get("min_tokens", 0):
                logits[[*stops, tiny.EOS]] = -torch.inf
            if params["top_k"]:
                logits[logits < logits.topk(params["top_k"]).values[-1]] = -torch.inf
            logps = (logits / params["temperature"]).log_softmax(0)
            ids.append(int(random.choice(len(logps), p=logps.exp().numpy())))
            logprobs.append({ids[-1]: SimpleNamespace(logprob=logps[ids[-1]].item(), rank=1)})
            candidates.append(logps.isfinite().nonzero()[:, 0].tolist())
            if any(stop in " ".join(tiny.WORDS[token] for token in ids) for stop in params.get("stop", ())):
                break
        self.written.append(ids)
        return SimpleNamespace(token_ids=ids, logprobs=logprobs, sampling_mask=SimpleNamespace(token_ids=candidates))


class Client(vllm_client.VLLMClient):
    """TRL's client, whose requests go to an `Engine` as JSON, and whose weights go there without NCCL."""

    def __init__(self, **_):
        self.base_url, self.model, self.engine = "", "tiny", Engine()

    def init_communicator(self, device):
        pass

    def get_server_info(self):
        model_config = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        return {"model_config": model_config, "lora_config": None}

    def update_named_params(self, metadata, named_params):
        for (announced, _, shape), (name, weight) in zip(metadata, named_params, strict=True):
            assert (announced, shape) == (name, list(weight.shape))
            self.engine.load_weights([(name, weight)])

    def reset_prefix_cache(self):
        self.engine.reset_prefix_cache()

    def reset_encoder_cache(self):
        pass

    def _post(self, url, **request):
        body = json.loads(json.dumps(request["json"]))
        if url == "/v1/completions":
            assert body.keys() <= {*FIELDS["CompletionRequest"].split()}, body
            prompts, params = (
                body["prompt"],
                {name: body[name] for name in FIELDS["SamplingParams"].split() if name in body},
            )
        else:
            assert url == "/inference/v1/generate"
            prompts, params = [body["token_ids"]], body["sampling_params"]
        params["logit_bias"] = {int(token): bias for token, bias in params.get("logit_bias", {}).items()}
        replies = self.engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling_params(**params))
        return {"choices": [_as_choice(reply, output) for reply in replies for output in reply.outputs]}


def _as_choice(reply, output):
    logps = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    content = [
        {"token": f"token_id:{token}", "token_id": token, "logprob": logp, "top_logprobs": []}
        for token, logp in zip(output.token_ids, logps, strict=True)
    ]
    choice = {"prompt_token_ids": reply.prompt_token_ids, "token_ids": output.token_ids}
    return choice | {"logprobs": {"content": content}, "sampling_mask": output.sampling_mask.token_ids}


def _is_available(min_version="0"):
    """From 0.33 on, TRL 1.21 hands the weights to vLLM's own transfer engines, for which nothing here stands in."""
    return Version(min_version) < Version("0.33")


@contextmanager
def installed():
    names = {"LLM": Engine, "SamplingParams": sampling_params, "StructuredOutputsParams": dict, "VLLMClient": Client}
    # TRL would set RANK and its like, for which the next trainer of this process would start a process group.
    names |= {"os": SimpleNamespace(environ={}, path=os.path), "ensure_master_addr_port": lambda: None}
    names |= {"AutoConfig": SimpleNamespace(from_pretrained=lambda *_, **__: tiny.config("llama"))}  # it has no folder
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(vllm_generation, create=True, **names))
        for module in (vllm_generation, grpo_trainer):
            stack.enter_context(patch.object(module, "is_vllm_available", _is_available))
        yield


def engine_of(trainer):
    """None on a rank that has no connection to the server."""
    generation = trainer.vllm_generation
    return getattr(generation, "llm", None) or getattr(getattr(generation, "vllm_client", None), "engine", None)


def largest_gap(batches):
    """Between the policy's and vLLM's log-probabilities. It is rounding if the weights and the tokens' places agree."""
    gaps = [
        (batch["old_per_token_logps"] - batch["sampling_per_token_logps"])[
            (batch["completion_mask"] * batch["tool_mask"]).bool()
        ]
        for batch in batches
    ]
    return torch.cat(gaps).abs().max().item()
