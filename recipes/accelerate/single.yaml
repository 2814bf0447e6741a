# One process. launch.sh names it so that a default config of yours, made for other work, does not apply.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
num_machines: 1
mixed_precision: "no"  # the precision follows `target.dtype`
