# Shards the drafter's weights, gradients and optimiser state with PyTorch's FSDP2.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_processes: 2  # give --num_processes: one for each GPU
num_machines: 1
main_process_port: 0  # any free one
mixed_precision: "no"  # the precision follows `target.dtype`
