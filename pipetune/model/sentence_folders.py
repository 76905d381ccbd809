"""Reads and writes the files that Sentence Transformers keeps beside an encoder: its modules, prompts and limit.

Both its old and its new spellings are read. The old ones are written, since other servers know only those.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.model.families.base import EncoderConfig
from pipetune.model.sentence_head import EMBEDDING, Module, SentenceHead
from pipetune.model.weights import SafetensorsStore, TensorStore, save_tensors
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import ModelSource, read_json
from pipetune.utilities.wording import listed
from pipetune.utilities.writing import write_json

MODULES_FILE = "modules.json"
ONNX_KEY = "sentence_transformers_modules"  # in the config.json of an ONNX folder, which has no such files

_LIBRARY = "sentence_transformers."
_ENCODER_FILE = "sentence_bert_config.json"
_MODEL_FILE = "config_sentence_transformers.json"
_WEIGHTS_FILE = "model.safetensors"
_POOLING_FOLDER = "1_Pooling"
_SCORES = "scores"  # the output of a cross-encoder's last module
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}  # by the kind of text
# In the order in which the vectors of several modes are joined.
_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATION_CLASSES = {
    None: "torch.nn.modules.linear.Identity",
    "tanh": "torch.nn.modules.activation.Tanh",
    "relu": "torch.nn.modules.activation.ReLU",
    "gelu": "torch.nn.modules.activation.GELU",
    "silu": "torch.nn.modules.activation.SiLU",
    "sigmoid": "torch.nn.modules.activation.Sigmoid",
}


@dataclass(frozen=True)
class SentenceModel:
    """All that Sentence Transformers adds to an encoder. The defaults are what it assumes of a plain one."""

    head: SentenceHead
    module_folders: Sequence[str] = ()  # where the model that was read has each module
    is_cross_encoder: bool = False
    max_length: int | None = None  # None: as many tokens as the encoder has positions
    lowers_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    kept_dimensions: int | None = None
    similarity: str = "cosine"

    @classmethod
    def plain(cls, config: EncoderConfig) -> SentenceModel:
        return cls(SentenceHead(config.width, config.max_length))

    def prompt(self, kind: str | None) -> str:
        """Returns the prompt of a `query`, of a `document`, or of a text of no stated kind."""
        names = _PROMPT_NAMES.get(str(kind), ())
        named_prompts = [self.prompts[name] for name in names if name in self.prompts]
        if named_prompts:
            return next(filter(None, named_prompts), "")
        return self.prompts.get(self.default_prompt_name or "", "")

    def with_prompt(self, kind: str, prompt: str) -> SentenceModel:
        """Returns the model with another prompt for a `query` or a `document`, in place of all that it had for it."""
        others = {name: text for name, text in self.prompts.items() if name not in _PROMPT_NAMES[kind]}
        return replace(self, prompts={**others, kind: prompt})

    def as_config(self) -> dict[str, Any]:
        """Returns the entry of an ONNX folder's config.json."""
        return {ONNX_KEY: asdict(self)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> SentenceModel:
        stored = config[ONNX_KEY]
        head = stored["head"]
        modules = tuple(Module(**module) for module in head["modules"])
        head = {**head, "pooling_modes": tuple(head["pooling_modes"]), "modules": modules}
        return cls(**{**stored, "head": SentenceHead(**head)})


def has_modules(source: ModelSource | None, config: Mapping[str, Any]) -> bool:
    """Returns whether a model is a bare encoder with modules after it. One with a head of transformers' is not."""
    if ONNX_KEY in config:
        return True
    architectures = [str(name) for name in config.get("architectures") or ()]
    has_head = any(name.endswith(("Classification", "QuestionAnswering")) for name in architectures)
    return source is not None and not has_head and source.has(MODULES_FILE)


def is_cross_encoder(source: ModelSource | None, config: Mapping[str, Any]) -> bool:
    """Returns whether a model has modules that score a pair of texts."""
    if ONNX_KEY in config:
        return bool(config[ONNX_KEY]["is_cross_encoder"])
    has_type = source is not None and has_modules(source, config) and source.has(_MODEL_FILE)
    return bool(source and has_type and source.minor_json(_MODEL_FILE).get("model_type") == "CrossEncoder")


def _unsupported(source: ModelSource, what: str) -> UserError:
    return UserError(
        f"{source.name} has {what}, which pipetune cannot run. It runs a Transformer, a Pooling, and then any Dense, "
        "LayerNorm and Normalize modules. Choose another --model."
    )


def _module_config(source: ModelSource, folder: str) -> dict[str, Any]:
    path = source.find(f"{folder}/config.json")
    if path is None:
        source.check_cached(f"{folder}/config.json")
        raise UserError(f"{source.name} lacks {folder}/config.json, which its {MODULES_FILE} lists. Copy it again.")
    return read_json(path)


def _pooling_modes(source: ModelSource, config: Mapping[str, Any]) -> tuple[str, ...]:
    named = config.get("pooling_mode") or [mode for mode, key in _POOLING_KEYS.items() if config.get(key)] or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    for mode in modes:
        if mode not in _POOLING_KEYS:
            raise _unsupported(source, f"the pooling mode '{mode}'")
    return modes


def _activation(source: ModelSource, config: Mapping[str, Any]) -> str | None:
    named = str(config.get("activation_function", _ACTIVATION_CLASSES["tanh"]))
    for activation, path in _ACTIVATION_CLASSES.items():
        if named.startswith("torch.") and named.rpartition(".")[2] == path.rpartition(".")[2]:
            return activation
    raise _unsupported(source, f"a Dense module with the activation {named}")


def _read_module(source: ModelSource, kind: str, folder: str, width: int) -> Module:
    has_config = kind != "Normalize" or source.has(f"{folder}/config.json")
    config = _module_config(source, folder) if has_config else {}
    reads = config.get("module_input_name", EMBEDDING)
    writes = config.get("module_output_name") or reads
    if reads != EMBEDDING or writes not in (EMBEDDING, _SCORES):
        raise _unsupported(source, f"a {kind} module from '{reads}' to '{writes}'")
    if kind == "Normalize":
        return Module("Normalize", width, width)
    if kind == "LayerNorm":
        return Module("LayerNorm", width, width)
    if config.get("in_features") != width or not isinstance(config.get("out_features"), int):
        raise UserError(
            f"{folder}/config.json of {source.name} must have in_features {width}, and out_features. Copy it again."
        )
    has_bias = bool(config.get("bias", True))
    has_residual = bool(config.get("use_residual"))
    return Module("Dense", width, config["out_features"], _activation(source, config), has_bias, has_residual)


def _listed_modules(source: ModelSource) -> list[tuple[str, str]]:
    """Returns the kind and the folder of each module after the encoder."""
    entries = source.minor_json(MODULES_FILE, list)
    if not all(isinstance(entry, dict) and {"type", "path"} <= entry.keys() for entry in entries):
        raise UserError(f"{MODULES_FILE} of {source.name} must list a type and a path for each module. Copy it again.")
    modules = []
    for position, entry in enumerate(entries):
        name = str(entry["type"])
        folder = str(entry["path"])
        kind = name.rpartition(".")[2]
        expected = [["Transformer"], ["Pooling"], ["Dense", "LayerNorm", "Normalize"]][min(position, 2)]
        if kind not in expected or not name.startswith(_LIBRARY):
            raise _unsupported(source, f"the module {name}")
        if Path(folder).is_absolute() or ".." in Path(folder).parts or (position == 0 and folder):
            raise _unsupported(source, f"the module {name} in the folder '{folder}'")
        modules.append((kind, folder))
    return modules[1:]


def _tokenizers_limit(source: ModelSource) -> int | None:
    """Newer versions of Sentence Transformers keep the limit on tokens there."""
    limit = source.minor_json("tokenizer_config.json").get("model_max_length")
    return int(limit) if isinstance(limit, (int, float)) else None


def read_sentence_model(source: ModelSource | None, config: Mapping[str, Any], encoder: EncoderConfig) -> SentenceModel:
    """Returns what a model's files say. One without them is read by the mean of its tokens."""
    if ONNX_KEY in config:
        return SentenceModel.from_config(config)
    plain = SentenceModel.plain(encoder)
    listed_modules = _listed_modules(source) if source else []
    if not (source and listed_modules):
        return plain
    (_, pooling_folder), *later = listed_modules
    pooling = _module_config(source, pooling_folder)
    modes = _pooling_modes(source, pooling)
    head = replace(plain.head, pooling_modes=modes, pools_prompt=bool(pooling.get("include_prompt", True)))
    for kind, folder in later:
        head = replace(head, modules=(*head.modules, _read_module(source, kind, folder, head.width)))

    of_encoder = source.minor_json(_ENCODER_FILE)
    of_model = source.minor_json(_MODEL_FILE)
    model_type = of_model.get("model_type", "SentenceTransformer")
    if model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise _unsupported(source, f"the type {model_type}")
    return SentenceModel(
        head=head,
        module_folders=[folder for _, folder in later],
        is_cross_encoder=model_type == "CrossEncoder",
        max_length=of_encoder.get("max_seq_length") or _tokenizers_limit(source),
        lowers_case=bool(of_encoder.get("do_lower_case")),
        prompts={name: text or "" for name, text in (of_model.get("prompts") or {}).items()},
        default_prompt_name=of_model.get("default_prompt_name"),
        kept_dimensions=of_model.get("truncate_dim"),
        similarity=of_model.get("similarity_fn_name") or "cosine",
    )


class ModulesStore:
    """The `TensorStore` of an encoder together with its modules, each of which has a file of its own."""

    def __init__(self, encoder: TensorStore, source: ModelSource, model: SentenceModel) -> None:
        self.name = encoder.name
        self.shapes = dict(encoder.shapes)
        self._encoder = encoder
        self._modules: dict[str, SafetensorsStore] = {}
        for name, module, folder in zip(model.head.module_names, model.head.modules, model.module_folders):
            if module.kind == "Normalize":
                continue
            path = source.find(f"{folder}/{_WEIGHTS_FILE}")
            if path is None:
                raise UserError(
                    f"{source.name} has no {folder}/{_WEIGHTS_FILE}. Weights in a pickle can run code, so they are "
                    "never loaded. If you trust the model, convert it with `SentenceTransformer(NAME).save(FOLDER)`."
                )
            store = SafetensorsStore(source.name, [path])
            self._modules[name] = store
            self.shapes.update({f"{name}.{key}": shape for key, shape in store.shapes.items()})
        missing = [each.name for each in model.head.parameters.values() if each.name not in self.shapes]
        if missing:
            raise UserError(f"The modules of {source.name} lack the tensors {listed(missing)}. Copy the model again.")

    def read(self, name: str) -> np.ndarray:
        module, _, key = name.partition(".")
        return self._modules[module].read(key) if module in self._modules else self._encoder.read(name)


def _pooling_config(head: SentenceHead) -> dict[str, Any]:
    config: dict[str, Any] = {"word_embedding_dimension": head.encoder_width}
    config.update({key: mode in head.pooling_modes for mode, key in _POOLING_KEYS.items()})
    if list(head.pooling_modes) != [mode for mode in _POOLING_KEYS if mode in head.pooling_modes]:
        config["pooling_mode"] = list(head.pooling_modes)  # the old keys cannot state an order
    return {**config, "include_prompt": head.pools_prompt}


def _written_module_config(module: Module, gives_scores: bool) -> dict[str, Any]:
    if module.kind == "LayerNorm":
        return {"dimension": module.inputs}
    config = {
        "in_features": module.inputs,
        "out_features": module.outputs,
        "bias": module.has_bias,
        "activation_function": _ACTIVATION_CLASSES[module.activation],
    }
    if module.has_residual:
        config["use_residual"] = True
    if gives_scores:
        config["module_output_name"] = _SCORES
    return config


def write_sentence_model(folder: Path, model: SentenceModel, tensors: Mapping[str, np.ndarray]) -> None:
    """Adds the files to an encoder's folder. `tensors` are those of the modules."""
    head = model.head
    kinds = ["Transformer", "Pooling", *(module.kind for module in head.modules)]
    paths = ["", _POOLING_FOLDER, *head.module_names]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"{_LIBRARY}models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths))
    ]
    write_json(folder / MODULES_FILE, entries)
    write_json(folder / _ENCODER_FILE, {"max_seq_length": model.max_length, "do_lower_case": model.lowers_case})
    of_model = {
        "model_type": "CrossEncoder" if model.is_cross_encoder else "SentenceTransformer",
        "prompts": dict(model.prompts),
        "default_prompt_name": model.default_prompt_name,
    }
    if not model.is_cross_encoder:
        of_model["similarity_fn_name"] = model.similarity
    write_json(folder / _MODEL_FILE, of_model)
    write_json(folder / _POOLING_FOLDER / "config.json", _pooling_config(head))
    for name, module in zip(head.module_names, head.modules):
        if module.kind == "Normalize":
            continue
        gives_scores = model.is_cross_encoder and name == head.module_names[-1]
        write_json(folder / name / "config.json", _written_module_config(module, gives_scores))
        module_tensors = {key.partition(".")[2]: value for key, value in tensors.items() if key.startswith(f"{name}.")}
        save_tensors(folder / name / _WEIGHTS_FILE, module_tensors.items())
