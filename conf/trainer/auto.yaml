# A GPU if there is one. `TrainerConfig` lists the supported trainer.NAME options.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
