# Shards the drafter's gradients and optimiser state with DeepSpeed. Needs the extra `deepspeed`.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
num_processes: 2  # give --num_processes: one for each GPU
num_machines: 1
main_process_port: 0  # any free one
mixed_precision: "no"  # the precision follows `target.dtype`
