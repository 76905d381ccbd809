"""Fine-tune BERT and its relatives, from a file of examples to a model in service.

>>> import pipetune
>>> run = pipetune.train("tickets.csv")
>>> pipetune.predict(run, ["I was charged twice"])

The names in `__all__` are the whole Python interface.
"""

from __future__ import annotations

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from pipetune.utilities.errors import TrainingError, UserError
from pipetune.utilities.version import __version__ as __version__

__all__ = [
    "Options",
    "Predictor",
    "TrainingError",
    "UserError",
    "compare",
    "embed",
    "evaluate",
    "export",
    "inspect",
    "load",
    "load_options",
    "predict",
    "serve",
    "train",
    "tune",
]

if TYPE_CHECKING:
    from pipetune.api import compare, embed, evaluate, export, inspect, load, predict, serve, train, tune
    from pipetune.options.loading import load_options
    from pipetune.options.training import Options
    from pipetune.serving.predictor import Predictor
else:
    # Each name is imported on first use, so that `--help` answers at once. The other names are in `api`.
    _MODULES = {"Options": "options.training", "Predictor": "serving.predictor", "load_options": "options.loading"}

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'pipetune' has no attribute {name!r}")
        return getattr(_import_module(f"pipetune.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
