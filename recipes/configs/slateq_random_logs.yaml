# Logs of a random policy in the simulator, some 200,000 slates. benchmarks/slate_offline.py records and uses them.
gamma: 1.0
num_train_epochs: 8
per_device_train_batch_size: 1024
hidden_size: 32
q_weight_decay: 10
save_strategy: "no"
