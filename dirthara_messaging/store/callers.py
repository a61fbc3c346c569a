"""Look at who is publishing, so that an error can name the remedy for that place. Only errors pay for this."""

import traceback
from typing import Any


def inside(module: str, method: str) -> Any:
    """The `self` of the nearest call of that method of Django's, or None if the caller is not within one."""
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, method):
            return frame.f_locals["self"]
    return None
