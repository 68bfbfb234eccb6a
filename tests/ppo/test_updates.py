import math

import pytest
import torch
import transformers
from datasets import Dataset
from peft import get_peft_model

from tests import tiny
from trl_ext.callbacks import LearnCallback


@pytest.mark.slow
@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_first_ratio_is_one_despite_dropout_and_temperature(tmp_path, kind, with_lora):
    given = {"peft_config": tiny.lora(kind, lora_dropout=0.1, init_lora_weights=False)} if with_lora else {}
    options = {"temperature": 0.7, "num_iterations": 2, "use_kl_loss": True, "epsilon": 1e-5}
    options["rewards"] = lambda completion_ids, **_: [sum(ids) for ids in completion_ids]
    run = tiny.trained(tmp_path, tiny.model(kind, dropout=0.5), given=given, **options)
    before_update, after_update = tiny.logged(run, "clip_ratio/region_mean")
    assert before_update == 0 < after_update
    assert tiny.logged(run, "kl") == [0]


@pytest.mark.slow
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "luspo", "cispo"])
@pytest.mark.filterwarnings("ignore:use_kl_in_reward and")
def test_batches_of_8x1_and_2x4_make_the_same_update(tmp_path, loss_type):
    terms = {"use_kl_loss": True, "use_kl_in_reward": True, "kl_loss_coef": 0.5, "entropy_coef": 0.1, "vf_coef": 1.0}
    options = terms | {"optim": "sgd", "learning_rate": 0.3, "max_steps": 3, "max_completion_length": 12}
    options |= {"loss_type": loss_type, "max_grad_norm": 0 if loss_type != "luspo" else 1}
    whole = tiny.trained(tmp_path, per_device_train_batch_size=8, **options)
    split = tiny.trained(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, **options)
    assert len(set(whole.batches[0]["completion_mask"].sum(1).tolist())) > 1
    torch.testing.assert_close(tiny.weights(split.model), tiny.weights(whole.model), atol=1e-5, rtol=0)


def test_one_update_equals_a_plain_second_implementation(tmp_path):
    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "entropy_coef": 0.3}
    run = tiny.trained(tmp_path, adv_estimator="reinforce_plus_plus", temperature=0.8, **options)
    batch, model, loss = run.batches[0], tiny.model(), 0
    for row, mask in enumerate(batch["completion_mask"].bool()):
        prompt, completion = (
            batch["prompt_ids"][row][batch["prompt_mask"][row].bool()],
            batch["completion_ids"][row][mask],
        )
        logits = model(torch.cat([prompt, completion])[None]).logits[0, len(prompt) - 1 : -1]
        policy = torch.distributions.Categorical(logits=logits / 0.8)
        loss -= (batch["advantages"][row][mask] * policy.log_prob(completion) + 0.3 * policy.entropy()).sum()
    (loss / batch["completion_mask"].sum()).backward()
    expected = {name: weight.detach() - 0.1 * weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(tiny.weights(run.model), expected, atol=1e-6, rtol=0)


def test_a_rollout_is_used_for_several_epochs_and_minibatches(tmp_path):
    run = tiny.trained(tmp_path, per_device_train_batch_size=4, steps_per_generation=2, num_iterations=3, max_steps=7)
    seen = [batch["completion_ids"].tolist() for batch in run.batches]
    assert seen[0:2] == seen[2:4] == seen[4:6]
    assert seen[6] not in seen[:6] and seen[0] != seen[1]


@pytest.mark.parametrize("separate", [False, True])
def test_only_the_critic_learns_while_it_warms_up(tmp_path, separate):
    critic = tiny.saved(tmp_path / "critic", tiny.model(seed=1)) if separate else None
    options = {"critic_warmup": 3, "weight_decay": 0.1, "critic_model_name_or_path": critic}
    for steps, policy_moves in ((3, False), (4, True)):
        run = tiny.trainer(tmp_path / "run", max_steps=steps, **options)
        before = tiny.weights(run.model)
        run.train()
        moved = tiny.changed(before, tiny.weights(run.model))
        assert "critic.head.weight" in moved
        assert any("critic" not in name for name in moved) == policy_moves


def test_the_critic_has_its_own_learning_rate(tmp_path):
    run = tiny.trained(tmp_path, learning_rate=1e-5, critic_learning_rate=0.25, max_steps=1)
    # Adam's first step moves each weight by its learning rate.
    assert run.model.critic.head.bias.item() == pytest.approx(0.25, rel=1e-3)
    moves = [(run.model.get_parameter(name) - old).abs().max() for name, old in tiny.weights(tiny.model()).items()]
    assert max(moves).item() == pytest.approx(1e-5, rel=0.05)


def test_a_users_optimizer_gets_the_critic_too(tmp_path):
    model = tiny.model()
    run = tiny.trained(tmp_path, model, given={"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)})
    assert run.model.critic.head.bias != 0


def test_drift_stops_a_rollouts_remaining_updates(tmp_path):
    options = {"num_iterations": 5, "weight_decay": 0.1}
    stopped = tiny.trained(tmp_path, max_steps=5, max_policy_drift=1e-6, **options)
    two_steps = tiny.trained(tmp_path, max_steps=2, **options)
    assert not tiny.changed(tiny.weights(two_steps.model), tiny.weights(stopped.model))
    longer = tiny.trained(tmp_path, max_steps=7, max_policy_drift=1e-6, **options)
    assert tiny.logged(longer, "skipped_updates") == [0, 0, 1, 1, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("with_lora", [False, True])
def test_nlpo_samples_and_learns_within_the_top_p_of_its_delayed_copy(tmp_path, with_lora):
    given = {"peft_config": tiny.lora("bart")} if with_lora else {}
    options = {
        "nlpo_top_p": 1e-6,
        "nlpo_min_tokens": 3,
        "nlpo_refresh_rollouts": 3,
        "use_kl_loss": True,
        "max_steps": 4,
    }
    run = tiny.trained(tmp_path, "bart", given=given, learning_rate=0.1, per_device_train_batch_size=16, **options)
    start = tiny.model("bart")

    def allowed_at_the_start(batch):
        for row, (prompt, mask) in enumerate(zip(batch["prompt_ids"], batch["prompt_mask"].bool(), strict=True)):
            ids = batch["completion_ids"][row][batch["completion_mask"][row].bool()]
            likeliest = start(prompt[mask][None], labels=ids[None]).logits[0].topk(3).indices
            yield from ((likeliest == ids[:, None]).any(1) | (ids <= 3)).tolist()  # special tokens always are

    assert [all(allowed_at_the_start(batch)) for batch in run.batches] == [True, True, True, False]
    assert tiny.logged(run, "entropy")[0] <= math.log(3 + 4)
    assert tiny.logged(run, "kl")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_frozen_encoder_runs_once_for_each_prompt_and_changes_no_number(tmp_path, kind, with_lora):
    options = {"use_kl_in_reward": True, "num_generations": 4, "steps_per_generation": 2, "num_iterations": 2}
    given = {"peft_config": tiny.lora(kind)} if with_lora else {}
    run = tiny.trainer(tmp_path, kind, given=given, freeze_encoder=True, max_steps=8, **options)
    encoded, before = [], tiny.weights(run.model)
    for model in filter(None, (run.model, run.ref_model)):
        model.get_encoder().register_forward_hook(lambda module, args, output: encoded.append(len(output[0])))
    tiny.without_self_check(run).train()
    assert encoded == [4, 4]  # two rollouts of four prompts
    moved = tiny.changed(before, tiny.weights(run.model))
    assert any(".decoder." in f".{name}" for name in moved)
    assert not any(".encoder." in f".{name}" or "shared" in name for name in moved)
    plain = tiny.trained(tmp_path, kind, max_steps=1, **options)
    for name in ("old_per_token_logps", "ref_per_token_logps"):  # the second comes from the kept encodings
        torch.testing.assert_close(run.batches[0][name], plain.batches[0][name])


def test_no_reference_is_loaded_without_kl_and_no_second_model_with_lora(tmp_path):
    assert "ref_per_token_logps" not in tiny.trained(tmp_path).batches[0]
    assert tiny.trainer(tmp_path).ref_model is None
    run = tiny.trained(tmp_path, use_kl_loss=True, given={"peft_config": tiny.lora()})
    assert run.ref_model is None and list(run.model.peft_config) == ["default"]
    assert tiny.logged(run, "kl")[1] != 0


def test_a_trained_adapter_is_its_own_reference_through_updates_and_a_resume(tmp_path):
    def start(**options):
        adapted = get_peft_model(tiny.model(), tiny.lora(init_lora_weights=False))
        one_prompt = Dataset.from_dict({"prompt": ["a b"] * 8})
        given = tiny.scripted("cat dog </s>", "dog </s>")
        return tiny.trained(tmp_path, adapted, data=one_prompt, given=given, use_kl_loss=True, **options)

    first = start(save_strategy="steps", save_steps=2)
    batches = first.batches + start(max_steps=4, resume_from_checkpoint="true").batches
    reference, policy = (
        [tiny.row_of(batch, "dog </s>", key) for batch in batches]
        for key in ("ref_per_token_logps", "old_per_token_logps")
    )
    assert reference == [policy[0]] * 4
    assert policy[3] != policy[0]


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_synced_reference_follows_the_policy(tmp_path, with_lora):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0, "max_steps": 4}
    run = tiny.trained(tmp_path, use_kl_loss=True, given={"peft_config": tiny.lora()} if with_lora else {}, **options)
    assert [kl == 0 for kl in tiny.logged(run, "kl")] == [True, False, True, False]


def test_a_checkpoints_decoding_settings_are_not_inherited(tmp_path):
    plain, opinionated = tiny.model("bart"), tiny.model("bart")
    opinionated.generation_config.update(do_sample=True, top_k=1, min_length=9, num_beams=4)
    opinionated.generation_config.update(suppress_tokens=[8], forced_eos_token_id=2, no_repeat_ngram_size=1)
    expected, actual = (tiny.trained(tmp_path, model, max_steps=1).batches[0] for model in (plain, opinionated))
    assert torch.equal(actual["completion_ids"], expected["completion_ids"])


def test_kl_is_zero_at_the_start_whatever_limits_the_sampling(tmp_path):
    limits = {"top_k": 3, "top_p": 0.8, "repetition_penalty": 1.3, "generation_kwargs": {"min_new_tokens": 3}}
    run = tiny.trained(tmp_path, use_kl_in_reward=True, max_steps=1, **limits)
    assert tiny.logged(run, "kl") == [0]
    assert run.batches[0]["completion_mask"].sum(1).min() == 4


def test_when_pad_is_eos_the_stop_is_trained_and_a_prompts_eos_is_attended(tmp_path):
    chats = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in ("a", "b c d") * 8]})
    given = {"processing_class": tiny.tokenizer(chat=True, pad="</s>")}
    options = {"per_device_train_batch_size": 16, "max_completion_length": 12, "max_steps": 1}
    batch = tiny.trained(tmp_path, "llama", data=chats, given=given, **options).batches[0]
    is_eos = batch["completion_ids"] == tiny.EOS
    assert is_eos[:, :-2].any()
    assert torch.equal(batch["completion_mask"].bool(), is_eos.cumsum(1) - is_eos.long() == 0)
    attended = {
        tuple(ids[mask.bool()].tolist()) for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
    }
    assert attended == {tuple(tiny.ids(f"<s> user {text} </s> bot")) for text in ("a", "b c d")}


def test_no_stored_tensor_has_a_vocabulary_axis(tmp_path):
    run = tiny.trained(tmp_path, tiny.model("t5", vocab_size=37), use_kl_loss=True, freeze_encoder=True, nlpo_top_p=0.9)
    assert not any(37 in tensor.shape for batch in run._buffer.batches for tensor in batch.values())


def test_a_uniform_policy_on_four_tokens_logs_their_entropy_under_any_padding(tmp_path):
    model = tiny.model("llama", vocab_size=4)
    torch.nn.init.zeros_(model.lm_head.weight)
    given = {"processing_class": tiny.tokenizer(tiny.WORDS[:4])}
    run = tiny.trained(tmp_path, model, given=given, max_steps=1, pad_to_multiple_of=16)
    assert tiny.logged(run, "entropy") == [pytest.approx(1.3863, abs=1e-4)]


def test_a_rollout_of_empty_answers_ends_finite_with_a_warning(tmp_path):
    model = tiny.model("bart")
    model.final_logits_bias[0, tiny.EOS] = 100
    with pytest.warns(UserWarning, match="Every completion of a rollout is empty"):
        run = tiny.trained(tmp_path, model, use_kl_loss=True)
    assert tiny.logged(run, "completions/mean_length") == [1, 1]
    assert all(weight.isfinite().all() for weight in run.model.parameters())


@pytest.mark.parametrize("quantity", ["loss", "gradient"])
def test_nothing_non_finite_reaches_the_weights(tmp_path, quantity):
    class Poison(LearnCallback):
        def on_learn_on_batch(self, args, state, control, *, model, batch, result, **kwargs):
            if quantity == "loss":
                batch["advantages"][0, 0] = torch.nan
            else:
                model.critic.head.bias.register_hook(lambda gradient: gradient * torch.nan)

    run = tiny.trainer(tmp_path, callbacks=[Poison()])
    before = tiny.weights(run.model)
    with pytest.raises(FloatingPointError, match=f"{quantity} of step 1 is not finite"):
        run.train()
    assert not tiny.changed(before, tiny.weights(run.model))


def test_bf16_and_activation_checkpointing_train(tmp_path):
    run = tiny.trained(tmp_path, "t5", bf16=True, activation_checkpointing=True, use_kl_loss=True, freeze_encoder=True)
    first, second = tiny.logged(run, "kl")
    assert first == 0 != second


def test_a_mixture_of_experts_adds_its_balancing_loss(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=16, num_key_value_heads=2, num_local_experts=4, **sizes)
    run = tiny.trained(tmp_path, transformers.MixtralForCausalLM(config), router_aux_loss_coef=0.1, max_steps=1)
    assert tiny.logged(run, "aux_loss")[0] > 0


def test_a_stream_of_prompts_trains(tmp_path):
    run = tiny.trained(tmp_path, data=tiny.prompts().to_iterable_dataset(), num_generations=2)
    assert len(run.batches) == 2
