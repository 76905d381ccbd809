"""Runs the manual's commands and Python snippets as they are written, with tiny models in place of the Hub's."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from unittest import mock

from pipetune import cli
from pipetune.options import training
from pipetune.serving.http import command
from pipetune.serving.http.server import running
from tests import kit

# A real shell expands each command. It then hands pipetune's arguments to this process, which spares Python's start.
# Nothing is installed: `make` only plans its target, and `pip` only checks that the extra exists.
_SHELL_FUNCTIONS = """
set -e
pipetune() { printf '%s\\0' "$@" >&$REQUESTS; echo >&$REQUESTS; read -r status <&$REPLIES; return "$status"; }
python() { test "$1" = run_seq_classification.py; pipetune train "${@:2}"; }
make() { command make --dry-run --directory "$ROOT" "$@" >/dev/null; }
pip() { extra=${2#*[}; grep -q "^${extra%]} = " "$ROOT/pyproject.toml"; }
curl() { command curl --fail --silent --noproxy '*' "$@"; }
"""
_TICKETS_KEPT = 48
_LAYERS_OF_ENCODER = {
    training.DEFAULT_MODEL: 6,
    training.DEFAULT_TAGGER: 2,
    training.DEFAULT_ANSWERING_MODEL: 2,
    "cross-encoder/ms-marco-MiniLM-L6-v2": 2,
    kit.BERT_TINY: 2,
    "bert-base-uncased": 12,
}


def blocks(page, languages=("sh", "console", "python")):
    """Returns the (language, source) of a page's blocks of code, in order."""
    found = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (kit.ROOT / page).read_text(encoding="utf-8"))
    return [(language, source) for language, source in found if language in languages]


def write_models(folder):
    """Writes a tiny model under each Hub name that the manual uses. A folder of that name is taken before the Hub."""
    samples = " ".join(path.read_text().lower() for path in kit.ROOT.glob("configs/samples/*/*"))
    vocabulary = [*kit.VOCABULARY[:5], *sorted(set(re.findall(r"\w+|\S", samples)))]
    for name, layers in _LAYERS_OF_ENCODER.items():
        (folder / name).mkdir(parents=True)
        sizes = {"vocab_size": len(vocabulary), "num_hidden_layers": layers, "max_position_embeddings": 512}
        kit.write_small_bert(folder / name, **sizes)
        (folder / name / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    kit.as_sentence_encoder(folder / training.DEFAULT_MODEL)
    kit.write_small_t5(folder / training.DEFAULT_T5, flan=True)


def prepare_folder(folder, models):
    """Gives an empty folder what the manual takes for granted: a clone's configs, and a user's Graphcore config."""
    for path in models.iterdir():
        (folder / path.name).symlink_to(path)
    shutil.copytree(kit.ROOT / "configs", folder / "configs")
    tickets = folder / "configs/samples/tickets/train.csv"
    kit.write_rows(tickets, kit.read_rows(tickets)[:_TICKETS_KEPT])
    (folder / ".venv/bin").mkdir(parents=True)
    (folder / ".venv/bin/activate").touch()
    (folder / "glue_tiny_test.json").write_text(json.dumps(kit.graphcore_config("runs")))


def run_shell(script):
    """Runs a script in bash, and its `pipetune` commands in this process. Any failure fails the test."""
    request_reader, request_writer = os.pipe()
    reply_reader, reply_writer = os.pipe()
    environment = {**os.environ, "REQUESTS": str(request_writer), "REPLIES": str(reply_reader), "ROOT": str(kit.ROOT)}
    inherited = (request_writer, reply_reader)
    with subprocess.Popen(["bash", "-c", _SHELL_FUNCTIONS + script], env=environment, pass_fds=inherited) as shell:
        for descriptor in inherited:
            os.close(descriptor)
        with open(request_reader) as requests, open(reply_writer, "w", buffering=1) as replies:
            for request in requests:
                print(cli.main(request.split("\0")[:-1]), file=replies)
    assert shell.returncode == 0, script


def commands_in(language, source):
    """Returns a shell block's commands. In a `console` block they follow a `$`, and the other lines are output."""
    if language == "sh":
        return source
    return "\n".join(re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)", source))


def run_blocks(found):
    """Runs blocks of code in order, and returns the names that the Python ones define.

    A server starts in the background on a free port, and the blocks after it get that address.
    """
    names = {}
    urls = {}
    with contextlib.ExitStack() as stack:

        def serve_in_the_background(options):
            server = stack.enter_context(running(options.model_copy(update={"port": 0})))
            urls[f"http://{options.host}:{options.port}"] = server.url

        stack.enter_context(mock.patch.object(command, "serve_command", serve_in_the_background))
        for language, source in found:
            code = source if language == "python" else commands_in(language, source)
            code = re.sub(r"http://[\w.:]+", lambda match: urls[match[0]], code)
            if language == "python":
                exec(code, names)
            else:
                run_shell(code)
    return names
