# One GPU for each job of a sweep. A job that is preempted or runs out of time is requeued,
# and goes on from its checkpoint.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 8
mem_gb: 16
timeout_min: 120
max_num_timeout: 10
array_parallelism: 32
