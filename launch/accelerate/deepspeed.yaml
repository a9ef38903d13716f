# Chooses the backend zero3 and bf16, where the scaletrain config names neither.
distributed_type: DEEPSPEED
num_processes: 2
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
