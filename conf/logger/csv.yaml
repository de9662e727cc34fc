_target_: lightning.pytorch.loggers.CSVLogger
save_dir: ${log_dir}
name: csv
