_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: ${log_dir}
name: ""
version: ""
default_hp_metric: false
filename_suffix: .anger # marks the event files that a new run in this directory deletes
