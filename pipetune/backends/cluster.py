"""Which of a run's processes this is, found without a framework."""

from __future__ import annotations

import importlib.util
import json
import os
import threading
from dataclasses import dataclass, field

from pipetune.utilities.errors import UserError

_EXAMPLE = '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}'

# Seconds without an answer after which a worker counts as dead. Answers go on while one is merely slow.
SILENCE_OF_THE_DEAD = 100

exit_waits_for_workers = threading.Event()  # set once a framework would hold this process until all others end too


@dataclass(frozen=True)
class Cluster:
    """This process's place among those that share a run."""

    index: int = 0
    size: int = 1
    poprun_replicas: int | None = None  # over all instances
    addresses: tuple[str, ...] = field(default=(), compare=False)  # host:port of each, where TF_CONFIG gives them

    @property
    def is_chief(self) -> bool:
        """The chief alone writes the run folder."""
        return self.index == 0

    def local_replicas(self, replicas: int) -> list[int]:
        each = replicas // self.size
        return list(range(self.index * each, (self.index + 1) * each))


def _from_tf_config(text: str) -> Cluster:
    others: list[str] = []
    try:
        config = json.loads(text)
        jobs, task = config["cluster"], config["task"]
        others = sorted({*jobs.keys(), task["type"]} - {"chief", "worker"})
        members = [(job, index) for job in ("chief", "worker") for index in range(len(jobs.get(job, ())))]
        if not others and all(isinstance(addresses, list) for addresses in jobs.values()):
            index = members.index((task["type"], int(task["index"])))
            return Cluster(index, len(members), addresses=tuple(str(jobs[job][number]) for job, number in members))
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    if others:
        raise UserError(
            f"TF_CONFIG has the job '{others[0]}', but pipetune knows only chief and worker: the workers hold the "
            "weights, and validate. Remove that job from TF_CONFIG everywhere, and do not start its process."
        )
    raise UserError(
        f"TF_CONFIG does not name this process as one of a list of workers. Unset it, or follow {_EXAMPLE}."
    )


def _from_slurm() -> Cluster:
    """`srun` sets a step's variables. A batch script alone is one process, however many tasks it has asked for."""
    if "SLURM_STEP_NODELIST" not in os.environ:
        return Cluster()
    return Cluster(int(os.environ.get("SLURM_PROCID", 0)), int(os.environ.get("SLURM_NTASKS", 1)))


def this_cluster() -> Cluster:
    """Asks poprun, then TF_CONFIG, and then Slurm. A TF_CONFIG of `{}` says that the process is alone."""
    has_poplar_sdk = importlib.util.find_spec("popdist") is not None
    if has_poplar_sdk:
        import popdist

        if popdist.isPopdistEnvSet():
            return Cluster(popdist.getInstanceIndex(), popdist.getNumInstances(), popdist.getNumTotalReplicas())
    text = os.environ.get("TF_CONFIG", "").strip()
    if text:
        return Cluster() if text == "{}" else _from_tf_config(text)
    return Cluster() if has_poplar_sdk else _from_slurm()  # only poprun joins IPU processes
