"""JAX hangs in a process that was forked after it had started, since its threads stay behind."""

from __future__ import annotations

import os

from pipetune.utilities.errors import UserError

_started_in: dict[str, int] = {}  # the process of each framework


def claim_framework(name: str) -> None:
    """Notes that this process runs the framework, or raises a `UserError` if the one that it was forked from did."""
    if _started_in.setdefault(name, os.getpid()) != os.getpid():
        raise UserError(
            f"This model runs on {name}, which cannot work in a process that was forked after it had started. Load the "
            "model in each worker and not before the fork: drop gunicorn's --preload, or use multiprocessing's 'spawn'."
        )
