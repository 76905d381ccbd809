"""TF_POPLAR_FLAGS, which the SDK reads once, while TensorFlow loads."""

import os

from . import NotModelled

_MODELLED = {"use_ipu_model", "executable_cache_path", "use_synthetic_data", "use_on_demand"}
_WITHOUT_EFFECT_ON_RESULTS = {
    "ipu_model_tiles",
    "max_compilation_threads",
    "max_infeed_threads",
    "show_progress_bar",
    "on_demand_device_poll_time",
    "on_demand_device_timeout",
}

_text = None


def freeze():
    """Later changes of the variable are not seen, so a program that sets it too late fails here as well."""
    global _text
    if _text is None:
        _text = os.environ.get("TF_POPLAR_FLAGS", "")


def parsed():
    freeze()
    result = {}
    for word in _text.split():
        name, equals, value = word[2:].partition("=")
        if not word.startswith("--") or name not in _MODELLED | _WITHOUT_EFFECT_ON_RESULTS:
            raise NotModelled(f"TF_POPLAR_FLAGS holds {word!r}, a flag that the stand-in does not know.")
        result[name] = {"true": True, "false": False}.get(value, value) if equals else True
    return result


def get(name):
    return parsed().get(name)


def running_on_ipu_model():
    # Unlike the driver, the SDK's Python side looks at the variable afresh on each call.
    return "--use_ipu_model" in os.environ.get("TF_POPLAR_FLAGS", "")
