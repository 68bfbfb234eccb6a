# t5-small on SciTLDR (Cachola et al. 2020): one-sentence summaries of abstracts. Two CPU cores are enough.
# Give the data by flags: --train_file train.jsonl --eval_file validation.jsonl, with "document" and "summary".
# All else is left to the defaults, which docs/results.md measures on these rows.
model_name_or_path: google-t5/t5-small
max_prompt_length: 256
