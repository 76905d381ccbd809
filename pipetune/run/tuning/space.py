"""The settings that are searched, and Optuna's choice of the next ones to try."""

from __future__ import annotations

import math
from typing import Any, Dict, Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from pipetune.options.training import Options
from pipetune.run.tuning.trials import Trial
from pipetune.utilities.errors import UserError

LEARNING_RATE = "optimizer_opts.learning_rate.max_learning_rate"
EPOCHS = "num_epochs"
BATCH_SIZE = "global_batch.size"

Space = Dict[str, BaseDistribution]

_LEARNING_RATE_FACTOR = 5  # the search goes this far above and below the default
_FACTOR = 2  # the same for the epochs and the batch size
_RANDOM_TRIALS = 5  # before the sampler follows the scores
_TRIALS_BEFORE_PRUNING = 3
_STATES = {"complete": TrialState.COMPLETE, "stopped": TrialState.PRUNED, "failed": TrialState.FAIL}


def searched_names(options: Options) -> list[str]:
    """Returns the dotted names of the settings to search. Those that the user has set stay as they are."""
    batch = options.global_batch
    given = {
        LEARNING_RATE: options.optimizer_opts.learning_rate.max_learning_rate,
        EPOCHS: options.num_epochs or options.total_num_train_samples,
        BATCH_SIZE: batch.size or batch.micro_batch_size or batch.grad_acc_steps_per_replica,
    }
    names = [name for name, value in given.items() if not value]
    if not names:
        raise UserError(
            "The learning rate, the length of training and the batch size are all set, so there is nothing to search. "
            "Leave one out, or unset a config's with `--lr null`, `--epochs null` or `--batch-size null`."
        )
    return names


def space_around(defaults: Mapping[str, Any]) -> Space:
    space: Space = {}
    for name, value in defaults.items():
        if name == LEARNING_RATE:
            space[name] = FloatDistribution(value / _LEARNING_RATE_FACTOR, value * _LEARNING_RATE_FACTOR, log=True)
        else:
            space[name] = IntDistribution(math.ceil(value / _FACTOR), round(value * _FACTOR), log=True)
    return space


def next_trial(earlier: Sequence[Trial], seed: int) -> optuna.Trial:
    """Returns a trial with its settings in `params`. They depend only on the arguments, so a resume repeats them."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = space_around(earlier[0].settings)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=(seed + len(earlier)) % 2**32),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_PRUNING),
    )
    for trial in earlier:
        past = optuna.trial.create_trial(
            state=_STATES[trial.state],
            value=trial.merit if trial.state == "complete" else None,
            params=trial.settings,
            distributions=space,
            intermediate_values={int(step): merit for step, merit in trial.progress.items()},
        )
        study.add_trial(past)
    return study.ask(space)
