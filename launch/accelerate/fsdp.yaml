# Chooses the backend fsdp and bf16, where the scaletrain config names neither.
distributed_type: FSDP
num_processes: 2
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
