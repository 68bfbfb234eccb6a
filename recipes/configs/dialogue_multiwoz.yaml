# A small model from scratch on MultiWOZ 2.1 (Budzianowski et al. 2018; Eric et al. 2019). One CPU core is enough.
# Give the data by flag: --data_dir FOLDER, which holds val.json[.zip], test.json[.zip] and db/*_db.json.
# To tune, add --test_split none: the report is then on goals held out of train_split.
train_split: val
test_split: test

# A rollout is 256 dialogues, learned from in 8 steps.
per_device_train_batch_size: 32
generation_batch_size: 256
max_steps: 400
learning_rate: 1.5e-3
critic_learning_rate: 3.0e-3
vf_coef: 1.0
lam: 0.9

use_kl_loss: true
kl_loss_coef: 0.005

eval_temperature: 0  # greedy
eval_steps: 80
