"""A stand-in for the Poplar SDK 3.4 on stock TensorFlow 2.6 and Keras 2.6, for tests only.

With the parent folder on PYTHONPATH, an unmodified program can import the SDK's modules (`importer` lists them).
They have the SDK's signatures, refuse what it refuses, and compute on the CPU. Whatever the SDK offers and the
stand-in does not is an AttributeError, an ImportError or a `NotModelled`, never a silent no-op.

Not imitated: memory limits, speed, stochastic rounding, float16 clipping, matmul partials and the IPU's random stream.

Environment variables:
    POPLAR_STANDIN_LOG        File that gets one JSON line per event (see `events`).
    POPLAR_STANDIN_IPUS       IPUs in the imagined system; 64 by default, 0 for a machine with none.
    POPLAR_STANDIN_REPLICAS   Replicas over all instances. Setting it stands for a launch by poprun.
    POPLAR_STANDIN_INSTANCES  Number of PopDist instances, one process each; 1 by default.
    POPLAR_STANDIN_INSTANCE   Index of this instance; 0 by default.
    POPLAR_STANDIN_EXCHANGE   A fresh, empty folder through which several instances talk.
"""


class NotModelled(Exception):
    """The SDK may well allow this, but the stand-in cannot say what it would do.

    It derives from no exception that the SDK raises, so that neither a handler nor a test mistakes it for a rule.
    """
