"""What a run asks of a back end before an engine is started."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Protocol, Sequence

from pipetune.backends.cluster import Cluster, this_cluster
from pipetune.backends.engine import WEIGHTS, Engine, InferenceEngine, Job
from pipetune.backends.plan import Plan, Workload
from pipetune.data_utils.batching.batches import Collator
from pipetune.model.blocks import Block
from pipetune.model.weights import Tensors
from pipetune.options.training import Options


@dataclass(frozen=True)
class Capabilities:
    """What a back end can do, where back ends differ."""

    precisions: Sequence[str] = ("float32", "float16", "mixed_float16", "mixed_bfloat16")
    compiles_without_data: bool = True  # or else --compile-only must read all of it
    shapes_follow_data: bool = False  # then --compile-only reads whatever of it is on this machine
    varies_depth: bool = True  # or else each update is padded with filler to the same number of micro-batches


@dataclass(frozen=True)
class InferenceJob:
    """A trained model that is only to be applied."""

    options: Options
    workload: Workload
    collator: Collator
    weights: Tensors
    threads: int | None = None  # the most in any pool on a CPU. None: one for each core


class Backend(Protocol):
    """Plans a layout and starts an engine for it. Only `start` may need the hardware."""

    name: str  # the value of the option `backend`
    capabilities: Capabilities = Capabilities()

    def is_available(self, options: Options) -> bool:
        """Returns whether `backend: auto` may pick it."""

    def prepare(self, options: Options) -> Mapping[str, Any]:
        """Called first, before anything loads a framework. Returns the options that the environment sets."""
        return {}

    def cluster(self, options: Options) -> Cluster:
        """Which of the run's processes this is. A back end may have to meet the others to know its devices."""
        return this_cluster()

    def plan(self, options: Options, workload: Workload, cluster: Cluster) -> Plan:
        """Checks the layout as it is written, and returns the one to run."""

    def restore_plan(self, record: Mapping[str, Any], blocks: Sequence[Block]) -> Plan | None:
        """The plan whose `record` a checkpoint holds, if a resumed run can go back to it."""
        return None

    def estimates(self, plan: Plan, options: Options, workload: Workload) -> tuple[dict[str, list[str]], str]:
        """Returns more columns for the log's table of stages, and the text to put below it."""

    def start(self, plan: Plan, job: Job, cluster: Cluster) -> Engine:
        """Loads the framework, and builds the model on the plan's devices."""

    def plan_inference(self, job: InferenceJob) -> Plan:
        """Returns the layout on which `start_inference` starts an engine."""
        return self.plan(job.options, job.workload, Cluster())

    def start_inference(self, job: InferenceJob) -> tuple[InferenceEngine, str]:
        """An engine with the weights loaded, and where it runs. A back end may have a lighter one than `start`."""
        self.prepare(job.options)
        plan = self.plan_inference(job)
        filler = job.collator.collate([], {}, plan.batching.shape)
        engine = self.start(plan, Job(job.options, filler, threads=job.threads), Cluster())
        engine.assign(WEIGHTS, job.weights)
        return engine, plan.headline

    def runs_int8(self) -> bool:
        """Returns whether `start_inference` takes `Quantised` weights."""
        return False
