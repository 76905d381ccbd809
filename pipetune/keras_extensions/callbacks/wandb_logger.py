"""wandb. Whatever goes wrong with it, training goes on."""

from __future__ import annotations

import contextlib
import inspect
import json
import logging
import os
import shlex
import uuid
from pathlib import Path
from typing import Any, Iterator, Literal, Mapping

import wandb

from pipetune.keras_extensions.callbacks.base import RunCallback
from pipetune.options.aliases import METRIC_ALIASES
from pipetune.options.training import Options
from pipetune.utilities import nested
from pipetune.utilities.analysis import ErrorAnalysis

log = logging.getLogger(__name__)

START_SECONDS, FINISH_SECONDS = 15, 30


def _has_login() -> bool:
    if "prompt" in inspect.signature(wandb.login).parameters:
        return bool(wandb.login(prompt=False, verify=False))
    return bool(wandb.api.api_key)  # the last client for Python 3.8


class WandbLogger(RunCallback):
    """Sends each record once. The update is a metric, since wandb drops steps that go back, as after a resume."""

    def __init__(self, options: Options, run_folder: Path, config: Mapping[str, Any]) -> None:
        self._options, self._folder, self._config = options, run_folder, config
        # The run's id, and the last (update, is a validation) that it was sent: a resume makes some records again.
        self._state_file = run_folder / "wandb.json"
        self._state: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "sent": [0, False]}
        with contextlib.suppress(OSError, ValueError):
            self._state.update(json.loads(self._state_file.read_text()))
        self._run: Any = None

    @contextlib.contextmanager
    def _errors_logged(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("wandb could not %s (%s); metrics.jsonl has everything", action, str(error).partition("\n")[0])
            self._run = None

    def _start(self, mode: Literal["online", "offline"], run_id: str) -> None:
        options = self._options
        limits = {"finish_timeout": FINISH_SECONDS} if "finish_timeout" in wandb.Settings.model_fields else {}
        self._run = wandb.init(
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            name=self._folder.resolve().name,
            entity=options.wandb_entity_name,
            project=options.wandb_project_name or os.environ.get("WANDB_PROJECT") or "pipetune",
            tags=options.wandb_tags,
            config=dict(self._config),
            dir=str(self._folder),
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", init_timeout=START_SECONDS, **limits),
        )
        self._run.define_metric("update")
        self._run.define_metric("*", step_metric="update")

    def on_train_begin(self, logs: Any = None) -> None:
        with self._errors_logged("start"):
            mode = wandb.setup(wandb.Settings(silent=True)).settings.mode
            run_id = self._state["id"]
            if mode == "online":
                try:
                    if _has_login():
                        self._start("online", run_id)
                        log.info("wandb: %s", self._run.url)
                        return
                    log.info("wandb has no login here; `wandb login` lets you watch runs live")
                except Exception as error:
                    log.warning("wandb cannot be reached (%s)", (str(error) or type(error).__name__).splitlines()[0])
                    run_id += "-offline"  # the client keeps the failed start's id taken, and would write nothing
            if mode != "disabled":
                self._start("offline", run_id)
                folder = shlex.quote(str(Path(self._run.dir).parent))
                log.info("wandb is offline. To upload later: wandb sync %s", folder)

    def _save_state(self) -> None:
        partial = self._state_file.with_suffix(".partial")
        partial.write_text(json.dumps(self._state))
        partial.replace(self._state_file)

    def on_record(self, record: Mapping[str, Any]) -> None:
        position = [record["update"], any(name.startswith("val_") for name in record)]
        if self._run is None or position <= self._state["sent"]:
            return
        with self._errors_logged("log"):
            self._run.log({METRIC_ALIASES.get(name, name): value for name, value in record.items()})
            self._state["sent"] = position
            self._save_state()

    def on_results(self, results: Mapping[str, Any], analyses: Mapping[str, ErrorAnalysis]) -> None:
        if self._run is None:
            return
        with self._errors_logged("log the results"):
            for part in ("train", *analyses):
                flat = nested.flatten({name: value for name, value in results[part].items() if name != "per_class"})
                self._run.summary.update({f"{part}/{name}": value for name, value in flat})
            tables = {}
            for split, analysis in analyses.items():
                for table in analysis.tables:
                    key = table.title.lower().replace(",", "").replace(" ", "_")
                    tables[f"{split}/{key}"] = wandb.Table(list(table.columns), data=list(map(list, table.rows)))
                if analysis.confusion:
                    tables[f"{split}/confusion_matrix"] = _confusion_chart(*analysis.confusion)
            if tables:
                self._run.log(tables)

    def on_close(self, succeeded: bool) -> None:
        if self._run is not None:
            with self._errors_logged("finish"):
                self._run.finish(exit_code=0 if succeeded else 1)


def _confusion_chart(names: Any, counts: Any) -> Any:
    truths, predictions = (indices.repeat(counts[counts > 0]).tolist() for indices in counts.nonzero())
    return wandb.plot.confusion_matrix(y_true=truths, preds=predictions, class_names=list(names))
