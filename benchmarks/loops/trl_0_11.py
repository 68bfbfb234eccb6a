"""TRL 0.11.4's PPO on T5, with a value head, as its summarization examples run it.

The job `t5_same_work` fixes the completions' length. `t5_learning` lets them stop, with the top-k and the
penalty for not stopping that our SciTLDR config has.
"""

import random
from itertools import count

import torch
import work
from pace import Pace
from trl import AutoModelForSeq2SeqLMWithValueHead, PPOConfig, PPOTrainer


def main() -> None:
    given = work.arguments()
    rows, tokenizer = work.read_rows(given.rows), work.load_tokenizer(given.model)
    config = PPOConfig(
        **{"batch_size": work.ROLLOUT, "mini_batch_size": work.MINIBATCH, "ppo_epochs": 1, "seed": given.seed},
        **{"learning_rate": work.RATE, "init_kl_coef": 0.001, "adap_kl_ctrl": False},
        accelerator_kwargs={"mixed_precision": "bf16" if given.bf16 else "no"},
    )
    model = AutoModelForSeq2SeqLMWithValueHead.from_pretrained(given.model)
    trainer = PPOTrainer(config, model, None, tokenizer)
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": work.NEW_TOKENS}
    if given.job == "t5_same_work":
        sampling["min_new_tokens"] = work.NEW_TOKENS
    else:
        sampling["top_k"] = 50
        random.Random(given.seed).shuffle(rows)
    pace = Pace()
    for start in count(0, work.ROLLOUT):
        batch = [rows[(start + index) % len(rows)] for index in range(work.ROLLOUT)]
        queries = [torch.tensor(ids, device=work.DEVICE) for ids in tokenizer([r["prompt"] for r in batch]).input_ids]
        model.eval()  # `step` leaves dropout on, which would slow its sampling and blur its samples
        with trainer.accelerator.autocast():
            responses = trainer.generate(queries, batch_size=work.ROLLOUT, **sampling)
        texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
        rewards = work.rouge1(texts, [row["summary"] for row in batch])
        if given.job == "t5_learning":
            stops = [ids[-1].item() == tokenizer.eos_token_id for ids in responses]
            rewards = [reward if stopped else reward - 0.1 for reward, stopped in zip(rewards, stops, strict=True)]
        trainer.step(queries, responses, [torch.tensor(reward) for reward in rewards])
        pace.rollout_done()


if __name__ == "__main__":
    main()
