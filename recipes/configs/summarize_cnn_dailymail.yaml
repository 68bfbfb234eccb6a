# The T5-base settings that RL4LMs published for CNN/DailyMail (Ramamurthy et al. 2022, arXiv 2210.01241).
# They count in tokens and we in completions, of 100 tokens at most: docs/migration.md gives the differences.
model_name_or_path: google-t5/t5-base
dataset_name: abisee/cnn_dailymail
dataset_config: 3.0.0
dataset_test_split: test
document_column: article
summary_column: highlights
prompt_template: "Summarize: {document}"
max_prompt_length: 512
truncation: right
max_completion_length: 100
generation_kwargs: {min_new_tokens: 50}
temperature: 1.0
top_k: 50
keep_sampling_mask: false
missing_eos_penalty: null
reward_funcs: [rouge1]
sft_steps: 0
word_credit: 0.0
sentence_gamma: 1.0

# 100 rollouts of about 5,120 tokens, 5 epochs each, in minibatches of one completion (theirs: 64 tokens).
num_generations: 1
generation_batch_size: 64
per_device_train_batch_size: 1
num_iterations: 5
max_steps: 32000
logging_steps: 320
learning_rate: 2.0e-6
lr_scheduler_type: constant
max_grad_norm: 0.5
epsilon: 0.2
adv_estimator: gae
gamma: 0.99
lam: 0.95
freeze_encoder: false

critic_model_name_or_path: google-t5/t5-base
critic_learning_rate: 2.0e-6
vf_coef: 0.5

use_kl_in_reward: true
kl_coef: 0.001
kl_ctrl: adaptive
target_kl: 0.2
kl_horizon: 640  # a rollout is a tenth of it, which is their rule

# They evaluate by sampling, so part of their gain is sharpening. Compare with --eval_temperature 0 --eval_top_k 0.
eval_temperature: 0.7
eval_top_k: 50
eval_generation_kwargs: {min_new_tokens: 50}
eval_steps: 0.1
