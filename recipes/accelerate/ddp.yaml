# Every process holds the whole drafter and optimiser. The fastest, and the one to use unless memory runs out.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2  # give --num_processes: one for each GPU
num_machines: 1
main_process_port: 0  # any free one
mixed_precision: "no"  # the precision follows `target.dtype`
