# A few thousand search result pages whose queries and documents are ids, most of them seen once or twice.
# Give the data by flags: --train_file train.jsonl --eval_file validation.jsonl
num_train_epochs: 10
learning_rate: 1.0e-2
weight_decay: 3
q_weight_decay: 10
id_penalty: 6
