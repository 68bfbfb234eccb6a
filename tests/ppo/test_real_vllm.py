"""What we and TRL send, read by vLLM's own classes. It needs `pip install '.[vllm]'`, and no GPU."""

import inspect
import json
from dataclasses import fields
from importlib.util import find_spec
from unittest.mock import patch

import pytest
from trl.generation import vllm_generation

from tests import tiny, vllm_stand_in

pytestmark = [pytest.mark.matrix, pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed.")]

LIMITS = {"min_new_tokens": 9, "suppress_tokens": [4], "logit_bias": {"8": 2}, "frequency_penalty": 0.5}
LIMITS |= {"bad_words": ["um"], "eos_token_id": 10, "stop_token_ids": [11], "stop_strings": list("vwxyz")}


def test_the_stand_in_has_vllms_fields():
    pytest.importorskip("vllm", "0.35")
    from vllm import SamplingParams
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    assert {*vllm_stand_in.FIELDS["SamplingParams"].split()} <= {*SamplingParams.__struct_fields__}
    assert {*vllm_stand_in.FIELDS["CompletionRequest"].split()} <= CompletionRequest.model_fields.keys()


def test_vllm_takes_the_arguments_of_a_colocated_engine(tmp_path):
    from vllm import LLM, EngineArgs

    with vllm_stand_in.installed(), patch.object(vllm_generation, "LLM") as engine:
        tiny.trainer(tmp_path, "llama", use_vllm=True, top_k=3)
    assert engine.call_args.kwargs.keys() <= {
        *inspect.signature(LLM).parameters,
        *(each.name for each in fields(EngineArgs)),
    }


@pytest.mark.parametrize(("mode", "top_k"), [("colocate", 0), ("server", 0), ("server", 3)])
def test_vllm_reads_our_options_as_they_are_meant(tmp_path, mode, top_k):
    from vllm import SamplingParams
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

    post = vllm_stand_in.Client._post
    with vllm_stand_in.installed(), patch.object(vllm_stand_in.Client, "_post", autospec=True, side_effect=post) as spy:
        run = tiny.trainer(tmp_path, "llama", use_vllm=True, vllm_mode=mode, top_k=top_k, generation_kwargs=LIMITS)
        run.generate(["a"])
    if mode == "colocate":
        params = SamplingParams(**vllm_stand_in.engine_of(run).requests[0][1])
    elif top_k:
        params = GenerateRequest.model_validate_json(json.dumps(spy.call_args.kwargs["json"])).sampling_params
    else:
        request = CompletionRequest.model_validate_json(json.dumps(spy.call_args.kwargs["json"]))
        assert not request.model_extra
        params = request.to_sampling_params(request.max_tokens, {"presence_penalty": 1.5, "top_k": 20})
    params.update_from_generation_config({"eos_token_id": [tiny.EOS, 3]}, tiny.EOS)
    assert (params.eos_token_id, params.stop_token_ids, params.stop) == (None, [10, 11], list("vwxy"))
    assert (params.min_tokens, params.logit_bias, params.bad_words) == (4, {8: 2, 4: -100}, ["um"])
    assert (params.presence_penalty, params.frequency_penalty, params.top_k) == (0, 0.5, top_k)
    assert params.include_stop_str_in_output and not params.skip_special_tokens
