"""The Hydra configuration, shipped in the wheel as `anger.conf`."""
