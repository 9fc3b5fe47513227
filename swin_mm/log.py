"""Messages about the work in progress."""

import logging

from mmengine.logging import MMLogger
from tqdm import tqdm


def log(message: str, level: int = logging.INFO) -> None:
    """Give a message to the current run's logger or, outside a run, print it as a plain line."""
    logger = MMLogger.get_current_instance()
    if logger.instance_name != "mmengine":  # the stand-by logger, which adds its name and the time
        logger.log(level, message)
    elif logger.isEnabledFor(level):
        tqdm.write(f"warning: {message}" if level == logging.WARNING else message)


def warn(message: str) -> None:
    log(message, logging.WARNING)
