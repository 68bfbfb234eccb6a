# t5-small on SciTLDR (Cachola et al. 2020): one-sentence summaries of abstracts. Two CPU cores are enough.
# Give the data by flags: --train_file train.jsonl --eval_file validation.jsonl, with "document" and "summary".
# The recipe freezes the encoder of an encoder-decoder model, and the embeddings that it shares.
model_name_or_path: google-t5/t5-small
prompt_template: "summarize: {document}"
max_prompt_length: 256
truncation: right
max_completion_length: 48

# A rollout is 8 prompts x 4 samples, learned from in 4 steps.
per_device_train_batch_size: 8
generation_batch_size: 32
num_generations: 4
# Abstracts differ far more in their scores than samples do, and a critic cannot see the reference. A group can.
adv_estimator: sentence_rloo
max_steps: 400
learning_rate: 3.0e-4
temperature: 1.0
top_k: 50
keep_sampling_mask: true

use_kl_in_reward: true
kl_coef: 0.001
missing_eos_penalty: 0.1
sft_coef: 0.0

eval_temperature: 0  # greedy
eval_steps: 200
