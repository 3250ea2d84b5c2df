"""Says what was running when a test failed, faulted or hung."""

import os
import threading
from contextlib import contextmanager

_descriptions = []


@contextmanager
def doing(description):
    _descriptions.append(description)
    try:
        yield
    except BaseException as error:
        error.__notes__ = [*getattr(error, "__notes__", []), str(description)]  # Python 3.10 has no add_note
        raise
    finally:
        _descriptions.pop()


def end_process(stderr, reason):
    os.write(stderr, "\n".join(["", reason, *map(str, _descriptions), ""]).encode())
    os._exit(1)


@contextmanager
def watchdog(name, seconds, stderr):
    """A kernel that waits on the wrong barrier phase never returns, and only ending the process frees the GPU."""
    timer = threading.Timer(seconds, end_process, (stderr, f"{name} has run for {seconds} seconds."))
    if seconds:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def check_each(subjects, check):
    """Goes on past a wrong result, since the pattern of failures is half of the diagnosis."""
    failures, passed = [], 0
    for subject in subjects:
        try:
            with doing(subject):
                check(subject)
            passed += 1
        except (AssertionError, ValueError) as error:
            failures.append((subject, error))
    if failures:
        details = ["\n".join([f"{type(error).__name__}: {error}", *error.__notes__]) for _, error in failures[:3]]
        others = "\n".join(f"also {subject}" for subject, _ in failures[3:15])
        raise AssertionError("\n\n".join([f"{len(failures)} failed, {passed} passed", *details, others]))
