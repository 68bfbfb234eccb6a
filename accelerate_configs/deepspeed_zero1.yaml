# ZeRO-1: the optimizer's state is split over the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8  # one for each GPU; or pass --num_processes
deepspeed_config:
  zero_stage: 1
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: false
