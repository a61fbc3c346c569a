import time


def wait_until(condition, timeout=30, what=None):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what or condition.__code__}")
        time.sleep(0.02)
    return value
