"""The table of model families. Each family is one module here, which owns its config and its blocks."""

from __future__ import annotations

from pipetune.model.families import bert, deberta, distilbert, electra, modernbert, mpnet, roberta, t5
from pipetune.model.families.base import EncoderConfig
from pipetune.model.families.config_checks import Json
from pipetune.utilities.errors import UserError

# By the `model_type` of config.json.
FAMILIES: dict[str, type] = {
    "bert": bert.BertConfig,
    "roberta": roberta.RobertaConfig,
    "xlm-roberta": roberta.XlmRobertaConfig,
    "distilbert": distilbert.DistilBertConfig,
    "electra": electra.ElectraConfig,
    "mpnet": mpnet.MPNetConfig,
    "deberta-v2": deberta.DebertaConfig,  # which is the type of DeBERTa-v3 too
    "modernbert": modernbert.ModernBertConfig,
    "t5": t5.T5Config,
    "mt5": t5.MT5Config,
}

ENCODERS = {model_type: kind for model_type, kind in FAMILIES.items() if issubclass(kind, EncoderConfig)}
ENCODER_DECODERS = {model_type: kind for model_type, kind in FAMILIES.items() if issubclass(kind, t5.T5Config)}


def read_encoder_config(config: Json, name: str, dropout: float | None = None) -> EncoderConfig:
    """Reads the config.json of the encoder called `name`. A `dropout` replaces every rate in it."""
    model_type = config.get("model_type")
    if model_type not in ENCODERS:
        raise UserError(
            f"The model {name} is of type '{model_type}', which this task does not support. "
            f"Choose a --model of type {', '.join(ENCODERS)}; a T5 needs --task text_to_text."
        )
    return ENCODERS[model_type].from_config(config, name, dropout)


def read_t5_config(config: Json, name: str, dropout: float | None = None) -> t5.T5Config:
    """Reads the config.json of the encoder-decoder called `name`. A `dropout` replaces its rate."""
    model_type = config.get("model_type")
    if model_type not in ENCODER_DECODERS:
        raise UserError(
            f"The model {name} is of type '{model_type}', but text_to_text needs a T5 or an mT5. "
            "Choose a --model such as google/flan-t5-small."
        )
    return ENCODER_DECODERS[model_type].from_config(config, name, dropout)
