# DDP: a whole copy of every model on each GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8  # one for each GPU; or pass --num_processes
