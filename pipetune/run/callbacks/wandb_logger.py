"""wandb, by its own conventions. Whatever goes wrong with it, training goes on.

It gets numbers only, unless `wandb_log_texts` is on.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import logging
import os
import shlex
import uuid
from pathlib import Path
from typing import Any, Iterable, Iterator, Literal, Mapping, Sequence

import numpy as np
import wandb

from pipetune.options.aliases import METRIC_ALIASES
from pipetune.options.publishing import publishable_options
from pipetune.options.training import Options
from pipetune.run.callbacks.base import RunCallback
from pipetune.utilities.analysis import ErrorAnalysis, Highlighted

log = logging.getLogger(__name__)

START_SECONDS, FINISH_SECONDS = 15, 30
_MOST_CHARTED_CLASSES = 100  # the chart has a row for each pair of them
_MOST_TABLE_ROWS = 1000
# The groups of scores in a split's results whose keys are our own. Those of any other may be the user's classes.
_SCORE_GROUPS = "first_stage", "has_answer", "no_answer"
# These turn off what wandb collects by itself about the user. Its measurements of the hardware are numbers, and stay.
_PRIVATE_SETTINGS: dict[str, Any] = {
    "x_disable_meta": True,  # the command line, the working folder, the login and the scheduler's variables
    "x_save_requirements": False,
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,  # a label that it looks for in the user's script
    "sagemaker_disable": True,  # the job's parameters, which it would add to the config
    "host": "",
    "docker": "",
    "program": "pipetune",
    "program_abspath": "pipetune",
    "program_relpath": "pipetune",
}


def _has_login() -> bool:
    if "prompt" in inspect.signature(wandb.login).parameters:
        return bool(wandb.login(prompt=False, verify=False))
    return bool(wandb.api.api_key)  # the last client for Python 3.8


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries that are numbers, or scores that are undefined."""
    return {name: value for name, value in values.items() if value is None or isinstance(value, (int, float))}


def _summary(results: Mapping[str, Any], splits: Iterable[str]) -> dict[str, Any]:
    """Returns the numbers of results.json that are named by pipetune, and not after anything in the data."""
    groups = {"train/": results["train"]}
    for number, phase in enumerate(results["train"].get("phases", ()), 1):
        groups[f"train/phases.{number}."] = phase["validation"]
    for split in splits:
        groups[f"{split}/"] = results[split]
        for name in _SCORE_GROUPS:
            groups[f"{split}/{name}."] = results[split].get(name, {})
        for kind in ("in_sample", "unseen"):
            groups[f"{split}/{kind}."] = results.get(kind, {}).get(split, {})
    for kind in ("mean", "std"):
        groups[f"cross_validation/{kind}."] = results.get("cross_validation", {}).get(kind, {})
    summary = {"failed": bool(results.get("failed"))}
    for prefix, group in groups.items():
        summary.update({prefix + name: value for name, value in _numbers(group).items()})
    return summary


def _confusion_chart(names: Sequence[str], counts: np.ndarray) -> Any:
    truths, predictions = (indices.repeat(counts[counts > 0]).tolist() for indices in counts.nonzero())
    return wandb.plot.confusion_matrix(y_true=truths, preds=predictions, class_names=list(names))


def _tables(analyses: Mapping[str, ErrorAnalysis]) -> dict[str, Any]:
    """Returns the report's tables and confusion matrices, which quote texts, ids and class names."""
    tables = {}
    for split, analysis in analyses.items():
        for table in analysis.tables:
            key = table.title.lower().replace(",", "").replace(" ", "_")
            rows = [
                [str(cell) if isinstance(cell, Highlighted) else cell for cell in row]
                for row in table.rows[:_MOST_TABLE_ROWS]
            ]
            tables[f"{split}/{key}"] = wandb.Table(list(table.columns), data=rows)
        # With more classes, the table of the commonest confusions stands in for it.
        if analysis.confusion and len(analysis.confusion[0]) <= _MOST_CHARTED_CLASSES:
            tables[f"{split}/confusion_matrix"] = _confusion_chart(*analysis.confusion)
    return tables


class WandbLogger(RunCallback):
    """Sends each record once, to the run that the user has open or else to one of its own."""

    def __init__(self, options: Options, run_folder: Path, config: Mapping[str, Any]) -> None:
        self._options = options
        self._folder = run_folder
        self._config = dict(config) if options.wandb_log_texts else publishable_options(config)
        # The run's id, its next step, and the last (update, is a validation) that it was sent: a resume makes some
        # records again.
        self._state_file = run_folder / "wandb.json"
        self._state: dict[str, Any] = {"id": None, "step": 0, "sent": [0, False]}
        with contextlib.suppress(OSError, ValueError):
            self._state.update(json.loads(self._state_file.read_text()))
        self._run: Any = None
        self._own_run: Any = None  # to be finished, even after a failure
        self._charted: set[str] = set()

    @contextlib.contextmanager
    def _errors_logged(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("wandb could not %s (%s); metrics.jsonl has everything", action, str(error).partition("\n")[0])
            self._run = None

    def _start(self, mode: Literal["online", "offline"], run_id: str, defaults: Any) -> None:
        """Arguments of `wandb.init` would override the environment, and it reads that only once in a process."""
        options, environment = self._options, os.environ
        limits = {"finish_timeout": FINISH_SECONDS} if "finish_timeout" in wandb.Settings.model_fields else {}
        private = {} if options.wandb_log_texts else _PRIVATE_SETTINGS
        # The folder is named after the data. Without a name, wandb makes one up.
        name = options.wandb_run_name or (self._folder.resolve().name if options.wandb_log_texts else None)
        tags = [*filter(None, environment.get("WANDB_TAGS", "").split(",")), *options.wandb_tags]
        fresh = environment.get("WANDB_RESUME") or ("allow" if mode == "online" else None)
        self._run = self._own_run = wandb.init(
            id=run_id,
            resume="allow" if self._state["id"] else fresh,
            mode=mode,
            name=environment.get("WANDB_NAME") or name,
            entity=options.wandb_entity_name,
            project=options.wandb_project_name or environment.get("WANDB_PROJECT") or defaults.project or "pipetune",
            tags=list(dict.fromkeys(tags)),
            config=dict(self._config),
            dir=environment.get("WANDB_DIR") or str(self._folder),
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", init_timeout=START_SECONDS, **limits, **private),
        )

    def _start_own_run(self) -> None:
        if not self._options.wandb_log_texts:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # a traceback has paths, and the host's name
        settings = wandb.setup().settings
        run_id = self._state["id"] or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        if settings.mode in ("online", "shared"):
            try:
                if _has_login():
                    self._start("online", run_id, settings)
                    log.info("wandb: %s", self._run.url)
                    return
                log.info("wandb has no login here; `wandb login` lets you watch runs live")
            except Exception as error:
                log.warning("wandb cannot be reached (%s)", (str(error) or type(error).__name__).splitlines()[0])
                # The failed start keeps the id taken in wandb's service, which may be that of a sweep's agent.
                wandb.teardown()
                os.environ.pop("WANDB_SERVICE", None)
        if settings.mode != "disabled":
            self._start("offline", run_id, settings)
            log.info("wandb is offline. To upload later: wandb sync %s", shlex.quote(str(Path(self._run.dir).parent)))

    def on_train_begin(self, logs: Any = None) -> None:
        with self._errors_logged("start"):
            if wandb.run is None:
                self._start_own_run()
            else:
                self._run = wandb.run
                self._run.config.setdefaults(dict(self._config))
                self._run.tags = tuple(dict.fromkeys([*(self._run.tags or ()), *self._options.wandb_tags]))
                log.info("wandb: logging to the run that is open, %s", self._run.id)
            if self._run is None:
                return
            if self._state["id"] != self._run.id:
                self._state.update(id=self._run.id, step=0)
            self._run.define_metric("update")
            self._save_state()

    def _save_state(self) -> None:
        partial = self._state_file.with_suffix(".partial")
        partial.write_text(json.dumps(self._state))
        partial.replace(self._state_file)

    def _log(self, values: Mapping[str, Any]) -> None:
        if self._own_run is None:  # the user may be counting steps too
            self._run.log(dict(values))
            return
        # Offline, a resumed run does not know its step, and would begin again at 0.
        step = max(self._state["step"], self._run.step)
        self._run.log(dict(values), step=step, commit=True)
        self._state["step"] = step + 1

    def on_record(self, record: Mapping[str, Any]) -> None:
        position = [record["update"], any(name.startswith("val_") for name in record)]
        if self._run is None or position <= self._state["sent"]:
            return
        with self._errors_logged("log"):
            values = {**record, **{alias: record[name] for name, alias in METRIC_ALIASES.items() if name in record}}
            for name in sorted(values.keys() - self._charted - {"update"}):  # not "*", which would take the user's too
                self._run.define_metric(name, step_metric="update")
            self._charted.update(values)
            self._log(values)
            self._state["sent"] = position
            self._save_state()

    def on_results(self, results: Mapping[str, Any], analyses: Mapping[str, ErrorAnalysis]) -> None:
        if self._run is None:
            return
        with self._errors_logged("log the results"):
            self._run.summary.update(_summary(results, analyses))
            tables = _tables(analyses) if self._options.wandb_log_texts else {}
            if tables:
                self._log(tables)
                self._save_state()

    def on_close(self, succeeded: bool) -> None:
        if self._own_run is not None:
            with self._errors_logged("finish"):
                self._own_run.finish(exit_code=0 if succeeded else 1)
