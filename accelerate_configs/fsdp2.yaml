# FSDP2: PyTorch's own sharding of weights, gradients and the optimizer's state.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8  # one for each GPU; or pass --num_processes
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false  # not supported; weights in bfloat16 are read shard by shard
