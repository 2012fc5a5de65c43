"""The receiving end of the library's log."""

import logging
import sys

logger = logging.getLogger("libddp")


def emit(message: str, is_warning: bool) -> None:
    if is_warning:
        logger.warning("%s", message)
    elif logger.hasHandlers():
        logger.debug("%s", message)
    else:
        # The user asked for this with LIBDDP_LOG=debug, and logging would drop it.
        print(f"libddp debug: {message}", file=sys.stderr)
