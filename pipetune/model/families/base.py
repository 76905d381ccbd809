"""What every encoder family supplies: Hugging Face's names, a config, and the blocks that the config calls for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Mapping, Sequence

from pipetune.model.blocks import Block, Parameter
from pipetune.model.families.config_checks import ACTIVATIONS, Json, check_numbers
from pipetune.model.ops import Array
from pipetune.model.scope import Scope
from pipetune.options.training import Pooling
from pipetune.utilities.errors import UserError

HIDDEN = ("hidden",)

_COUNTS = "vocabulary", "layers", "heads", "positions"


@dataclass(frozen=True)
class Family:
    """The facts that config.json does not state: Hugging Face's names for tensors and settings, and its habits.

    Loading and saving share these names.
    """

    architecture: str  # the class that loads a saved model
    prefix: str  # of the encoder's tensors
    block: str  # of the tensors of block {}
    block_names: Mapping[str, str]  # our role -> Hugging Face's module
    pooler: str
    classifier: str
    config_keys: Mapping[str, str]  # our setting -> the key in config.json
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for settings that config.json does not hold
    word_table: str = "word_embeddings"
    embedding_norm: str = "LayerNorm"
    has_position_table: bool = True
    adapted_roles: tuple[str, ...] = ("query", "value")  # the matrices that get low-rank adapters
    # How a saved model can read the mean of the tokens: through one more layer, by a setting, or not at all.
    mean_pooling: Literal["layer", "setting", None] = "layer"
    answer_head: str = "qa_outputs"
    tagger_has_head_dropout: bool = True  # or else that of the hidden states
    dropout_before_pooler: bool = False
    dropout_after_attention: bool = True
    positions_follow_padding_id: bool = False

    def architecture_for(self, purpose: str) -> str:
        """The class with another head, such as TokenClassification."""
        return self.architecture.replace("SequenceClassification", purpose)

    def layer_modules(self, index: int) -> dict[str, str]:
        """Returns the full name of each module of one layer, by our role for it."""
        prefix = self.prefix + self.block.format(index)
        return {role: prefix + name for role, name in self.block_names.items()}


@dataclass(frozen=True)
class EncoderConfig(ABC):
    """An encoder's sizes and settings, under the same names for every family.

    Each family is a subclass. It sets `family`, adds the settings that it alone has, and builds its blocks.
    """

    family: ClassVar[Family]

    model_type: str
    vocabulary: int
    width: int
    layers: int
    heads: int
    inner_width: int
    activation: str
    hidden_dropout: float
    attention_dropout: float
    head_dropout: float
    positions: int
    token_types: int  # 0: the family has no such table
    epsilon: float
    padding_id: int
    pooler_dropout: float = 0  # before the pooler
    answer_dropout: float = 0  # before the head that finds answers
    pooler_activation: str = "tanh"
    pooling: str = "first"  # for a family that has a setting for it
    # What a run's options add.
    zeroed_biases: tuple[str, ...] = ()  # roles
    frozen_layers: int | None = None  # above the embeddings, which are then frozen too
    lora_rank: int = 0
    lora_alpha: float = 0

    @classmethod
    def from_config(cls, config: Json, name: str, dropout: float | None = None) -> EncoderConfig:
        """Reads the config.json of a model of this family. A `dropout` replaces every rate in it."""
        settings = _named_settings(cls.family, config, name, dropout)
        is_absolute = (config.get("position_embedding_type") or "absolute") == "absolute"
        if (cls.family.has_position_table and not is_absolute) or config.get("is_decoder"):
            raise UserError(f"The model {name} is not a plain encoder with absolute positions. Choose another --model.")
        if settings["width"] % settings["heads"]:
            raise UserError(
                f"{cls.family.config_keys['width']} ({settings['width']}) must be a multiple of "
                f"{cls.family.config_keys['heads']} ({settings['heads']}) in the config of {name}."
            )
        settings.update(cls.derived_settings(config, name))
        return cls(model_type=config["model_type"], pooling=cls.saved_pooling(config), **settings)

    @classmethod
    def derived_settings(cls, config: Json, name: str) -> dict[str, Any]:
        """Returns the settings that take more than a key of config.json, and refuses unsupported variants."""
        return {}

    @classmethod
    def saved_pooling(cls, config: Json) -> Pooling:
        """Returns the tokens that a classifier reads, according to its config.json."""
        return "first"

    def pooling_entries(self, pooling: str) -> dict[str, Any]:
        """Returns the entries of config.json from which `saved_pooling` reads this pooling."""
        return {}

    @abstractmethod
    def embedding_blocks(self) -> list[Block]:
        """Returns the blocks before the first layer. The first of them writes `hidden`."""

    @abstractmethod
    def layer_block(self, index: int) -> Block:
        """Returns the block of one layer, which reads and writes `hidden`."""

    @abstractmethod
    def with_pooler(self, encoder: Sequence[Block]) -> list[Block]:
        """Returns the encoder's blocks followed by `pool`, which writes `pooled` [rows, slots, width]."""

    def token_head_parameters(self) -> dict[str, Parameter]:
        """Returns the weights that `token_head_features` uses."""
        return {}

    def token_head_features(self, scope: Scope[Any], x: Array) -> Array:
        """Returns what the last layer of a head that reads every token gets, from hidden states [tokens, width]."""
        return x

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    @property
    def first_position(self) -> int:
        return self.padding_id + 1 if self.family.positions_follow_padding_id else 0

    @property
    def max_length(self) -> int:
        return self.positions - self.first_position


def _named_settings(family: Family, config: Json, name: str, dropout: float | None) -> dict[str, Any]:
    """Returns the checked values of the family's `config_keys`, by our names. A name's ending tells its kind."""
    keys = family.config_keys
    sizes = [key for ours, key in keys.items() if ours in _COUNTS or ours.endswith("width")]
    fractions = [key for ours, key in keys.items() if ours.endswith(("dropout", "epsilon"))]
    check_numbers(config, name, sizes=sizes, fractions=fractions)
    found = {ours: config[key] for ours, key in keys.items() if config.get(key) is not None}
    settings = {**family.defaults, **found}
    settings.setdefault("head_dropout", settings["hidden_dropout"])
    if dropout is not None:
        settings.update({ours: dropout for ours in settings if ours.endswith("dropout")})
    if family.dropout_before_pooler:
        settings["pooler_dropout"] = settings["head_dropout"]
    missing = [key for ours, key in keys.items() if ours not in settings]
    if missing:
        raise UserError(f"The config.json of {name} lacks {', '.join(missing)}. Add it, or choose another --model.")
    for ours in settings.keys() & {"activation", "pooler_activation"}:
        if settings[ours] not in ACTIVATIONS:
            raise UserError(
                f"The model {name} has the activation '{settings[ours]}' ({keys[ours]}). "
                f"Supported are {', '.join(ACTIVATIONS)}."
            )
        settings[ours] = ACTIVATIONS[settings[ours]]
    return settings
