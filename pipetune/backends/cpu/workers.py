"""Sums over the workers that TF_CONFIG lists, through `tf.distribute` collectives.

Only the main thread calls this, after the pipeline has drained and in the same order on every worker: collectives
issued by stage threads could deadlock. There is no time limit, so a slow worker is waited for. A dead one stops
sending heartbeats to TensorFlow's coordination service, which then fails the collectives of the others.
"""

from __future__ import annotations

import functools
import logging
from typing import Sequence

import tensorflow as tf

from pipetune.keras_extensions.tensorflow_start import native_noise_hidden
from pipetune.utilities.errors import TrainingError, UserError

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=None)  # a process can join its cluster only once
def _strategy() -> tf.distribute.Strategy:
    resolvers = tf.distribute.cluster_resolver
    listed = resolvers.TFConfigClusterResolver()
    addresses = [address for job in listed.cluster_spec().as_dict().values() for address in job]
    log.info("Waiting for all %d workers: %s", len(addresses), ", ".join(addresses))
    # The strategy sees one CPU a worker. It would otherwise claim each GPU as a replica, stage or not.
    resolver = resolvers.SimpleClusterResolver(
        listed.cluster_spec(), "", listed.task_type, listed.task_id, num_accelerators={"GPU": 0}, rpc_layer="grpc"
    )
    try:
        with native_noise_hidden(show_on_failure=False):
            return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError:
        raise UserError(
            "With TF_CONFIG set, pipetune must be the first to use TensorFlow. Start a new process."
        ) from None
    except tf.errors.OpError as error:
        raise TrainingError(
            f"The workers could not meet ({error.message.splitlines()[0]}). Check that each address in TF_CONFIG is "
            "reachable and its port is free, and that every worker has been started."
        ) from None


class Workers:
    """Joins the cluster, and then sums tensors over all its workers."""

    def __init__(self) -> None:
        strategy = _strategy()

        def reduce(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            placed = [tf.identity(tensor) for tensor in tensors]  # on the strategy's device
            return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, placed)

        self._sum = tf.function(lambda tensors: strategy.run(reduce, (tensors,)), autograph=False)

    def sum(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        try:
            return self._sum(list(tensors))
        except tf.errors.ResourceExhaustedError:
            raise
        except tf.errors.OpError as error:
            log.debug("%s", error.message)
            raise TrainingError(
                "Another worker has died or cannot be reached; its own output may say why. Start all workers again "
                "with --resume and the chief's run folder; their number may differ."
            ) from None
