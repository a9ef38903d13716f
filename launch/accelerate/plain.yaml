# Starts the ranks, on GPUs or CPUs, and leaves the backend and the precision to the scaletrain config.
distributed_type: MULTI_GPU
num_processes: 2
rdzv_backend: static
same_network: true
