# ZeRO-3 over several machines. multi_node.slurm fills in their number, this one's rank and the main address.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 2
num_processes: 16  # over all machines
machine_rank: 0
rdzv_backend: static
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: true
  zero3_save_16bit_model: true
