# Every GPU of each node; on CPUs, trainer.devices=N gives N ranks.
defaults:
  - auto

devices: auto
strategy: ddp
