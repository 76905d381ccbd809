"""Options from the words of a command line, or from the text of a config."""

import pipetune
from pipetune.options.flags import Parser


def from_flags(*words, config=None):
    parser = Parser("train", "", "")
    parser.add_options(pipetune.Options)
    return pipetune.load_options(config, **parser.parse(words))


def from_text(tmp_path, text, name="config.yml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return pipetune.load_options(tmp_path / name)
