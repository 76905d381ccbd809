"""Where a Hugging Face model's files come from: a folder or the Hub, each file fetched when it is first needed."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipetune.utilities import hub
from pipetune.utilities.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON ({error}). Restore the file, or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Restore the file, or download it again.")
    return content


@dataclass(frozen=True)
class ModelSource:
    """A model by its folder or Hub name. Whatever goes wrong is a `UserError` that names `option`."""

    name: str
    option: str = "--model"

    @property
    def folder(self) -> Path | None:
        """The local folder, if it is one. A run folder stands for its export."""
        path = Path(self.name).expanduser()
        if path.is_dir():
            is_run = not (path / "config.json").exists() and (path / "model").is_dir()
            return path / "model" if is_run else path
        if path.is_file():
            raise UserError(f"{self.option} {self.name} is a file. Give the folder that holds config.json.")
        if self.name.startswith((".", "~")) or os.path.isabs(self.name) or self.name.count("/") > 1:
            raise UserError(f"{self.option} {self.name}: there is no such folder. Check the path.")
        return None

    def find(self, filename: str) -> Path | None:
        folder = self.folder
        if folder:
            return folder / filename if (folder / filename).is_file() else None
        try:
            return hub.download(self.name, filename)
        except hub.HubError as error:
            if error.not_found:
                return None
            raise UserError(
                f"Could not download {filename} of {self.name}: {error}. "
                f"Check the network, or give {self.option} a folder that holds the model."
            ) from None

    def config(self) -> dict[str, Any]:
        path = self.find("config.json")
        if path:
            return read_json(path)
        if self.folder:
            raise UserError(
                f"{self.option} {self.name} has no config.json. Give the folder of a model, or of a finished run."
            )
        raise UserError(
            f"{self.option} {self.name} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        )

    def weight_files(self) -> list[Path]:
        single = self.find("model.safetensors")
        if single:
            return [single]
        index = self.find("model.safetensors.index.json")
        if index is None:
            raise UserError(
                f"{self.name} has no model.safetensors. Weights in a pickle (pytorch_model.bin) can run code, so they "
                "are never loaded. If you trust the model, convert it with transformers, as in "
                "`AutoModel.from_pretrained(NAME).save_pretrained(FOLDER)` (AutoModelForSequenceClassification keeps "
                f"a trained head), copy the tokenizer's files there, and give that folder to {self.option}."
            )
        shards = {name: self.find(name) for name in sorted(set(read_json(index).get("weight_map", {}).values()))}
        missing = [name for name, path in shards.items() if path is None]
        if missing:
            raise UserError(f"{self.name} lacks {', '.join(missing)}, which its index lists. Download it again.")
        return [path for path in shards.values() if path]
