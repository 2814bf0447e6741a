# DDP on two machines of eight GPUs. Run this on each, with `output` on a disk that they share:
#   accelerate launch --config_file recipes/accelerate/multi-node.yaml --main_process_ip FIRST_MACHINE \
#     --machine_rank 0_OR_1 -m distill run RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 16  # of all machines together
num_machines: 2
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the precision follows `target.dtype`
