# A frozen all-MiniLM-L6-v2 reads the simulator's items as titles, and its users as "I like pets and cars".
# Evaluation uses titles that were never trained on. For your own logs, pass --model_name_or_path and --train_file instead.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
max_steps: 1500
n_step: 2
eval_episodes: 2000
