"""The config that `--data` derives: scale, augmentation and schedule."""
