# The best of 8 samples from t5-small on SciTLDR (Cachola et al. 2020). Two CPU cores are enough.
# Give the data by flags: --train_file train.jsonl --eval_file validation.jsonl, with "document" and "summary".
model_name_or_path: google-t5/t5-small
prompt_template: "summarize: {document}"
max_prompt_length: 256
truncation: right
max_completion_length: 48
num_generations: 8
max_train_samples: 600  # nearly all the time goes into sampling
