"""TRL's GRPO."""

import work
from datasets import Dataset
from pace import Pace
from trl import GRPOConfig, GRPOTrainer

if __name__ == "__main__":
    given = work.arguments()
    GRPOTrainer(
        given.model,
        work.rouge1,
        GRPOConfig(**work.grpo_options(given), num_generations=work.GROUP),
        train_dataset=Dataset.from_list(work.read_rows(given.rows)),
        processing_class=work.load_tokenizer(given.model),
        peft_config=work.adapter(given),
        callbacks=[Pace()],
    ).train()
