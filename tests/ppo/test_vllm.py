"""TRL's own vLLM code, talking to a stand-in for the server. No real vLLM runs here."""

from unittest.mock import Mock

import pytest
import torch
from trl.generation.vllm_generation import VLLMGeneration

from tests import tiny


@pytest.fixture
def sent(monkeypatch):
    """The weights of each synchronisation. The server answers "cat" or "dog", each from those two candidates."""
    updates, (cat, dog) = [], tiny.ids("cat dog")

    def connect(self):
        self.vllm_client = Mock()
        self.vllm_client.get_server_info.return_value = {
            "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        }
        self.vllm_client.update_named_params.side_effect = lambda metadata, weights: updates.append(
            ([name for name, _, _ in metadata], {name: weight.clone() for name, weight in weights})
        )

    def generate(self, prompts, **_):
        completions = [[(cat, dog)[row % 2], tiny.EOS] for row in range(len(prompts))]
        candidates = [[[cat, dog], [tiny.EOS]]] * len(prompts)
        return prompts, completions, [[[-0.7], [0.0]]] * len(prompts), None, candidates

    monkeypatch.setattr(VLLMGeneration, "_init_vllm", connect)
    monkeypatch.setattr(VLLMGeneration, "generate", generate)
    return updates


@pytest.mark.parametrize("setup", ["value head", "separate critic", "lora"])
def test_vllm_gets_the_policys_weights_and_not_the_critics(tmp_path, sent, setup):
    critic = tiny.saved(tmp_path / "critic", tiny.model("llama", seed=1)) if setup == "separate critic" else None
    given = {"peft_config": tiny.lora("llama")} if setup == "lora" else {}
    options = {"use_vllm": True, "vllm_mode": "server", "use_kl_loss": True, "critic_model_name_or_path": critic}
    run = tiny.trained(tmp_path / "run", "llama", given=given, **options)
    run.vllm_generation.sync_weights()
    policy = run.model.merge_and_unload() if setup == "lora" else run.model
    announced, weights = sent[-1]
    assert announced == list(weights) == list(tiny.weights(tiny.model("llama")))
    torch.testing.assert_close(weights, tiny.weights(policy, without_critic=True))
    assert tiny.changed(sent[0][1], weights)


def test_log_probabilities_are_normalised_over_vllms_candidates(tmp_path, sent):
    run = tiny.trained(tmp_path, "llama", use_vllm=True, vllm_mode="server", max_steps=1)
    batch = run.batches[0]
    assert batch["old_per_token_logps"][:, 1].tolist() == [0] * 8
    assert batch["old_per_token_logps"][:, 0].exp().tolist() == pytest.approx([0.5] * 8, abs=0.1)
