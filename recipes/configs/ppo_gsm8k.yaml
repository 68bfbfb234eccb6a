# GRPO on GSM8K's word problems (Cobbe et al. 2021), paid for the right final answer. It is sized for one GPU.
# Give the data by flags: --dataset_name openai/gsm8k --dataset_config main --dataset_test_split test,
# or --train_file train.jsonl, with "question" and "answer" as published.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
prompt_column: question
answer_column: answer
prompt_template: "{prompt}\n\nWork it out step by step. End with a line that has #### and then the number alone."
max_prompt_length: 384
max_completion_length: 320
reward_funcs: [final_answer]

# A rollout is 8 problems x 8 samples, learned from in one step.
adv_estimator: grpo
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
generation_batch_size: 64
max_steps: 200
learning_rate: 2.0e-6
kl_coef: 0.001
max_eval_samples: 200
