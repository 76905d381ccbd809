"""The options of `load`, `predict`, `evaluate`, `export` and `inspect`."""

# As in training.py, pydantic evaluates the annotations on Python 3.8 too.
# ruff: noqa: UP045

from __future__ import annotations

from typing import Literal, Optional

from pydantic import NonNegativeInt, PositiveInt

from pipetune.options.data import FilesOrTables, Problem
from pipetune.options.fields import (
    ROW_TASKS,
    Answering,
    BackendName,
    Embedding,
    Layout,
    Output,
    Ranking,
    Recipe,
    Section,
    Spans,
    TaskName,
    TextToText,
)
from pipetune.options.reading import FileFormatOptions, OneOrMore
from pipetune.options.training import LogLevel, LongTexts, Options, Pooling, Precision, RankerName


class _Model(Section):
    model: str = Recipe(..., "A saved model, a run folder, a hub name or an ONNX folder.", group="Model")
    problem: Optional[Problem] = Recipe(
        None, "The kind of labels, for a model whose config does not say.", tasks=["classification"]
    )
    logging: LogLevel = Output("INFO", "How much to print.")


class _Input(FileFormatOptions):
    input: FilesOrTables = Recipe(list, "The file or files to read.", group="Data")
    datafiles: OneOrMore = Ranking(list, "For ranking, the texts of the run that --input names.")
    qrels: Optional[str] = Ranking(None, "For ranking, the judgements to score against.")


class LoadOptions(_Model):
    """A saved model, where to run it, and any departures from how it was trained."""

    max_seq_length: Optional[PositiveInt] = Recipe(None, "Tokens per example. Unset: as in training.")
    long_texts: Optional[LongTexts] = Recipe(None, "Unset: as in training.", tasks=[*ROW_TASKS, "ranking"])
    max_windows: Optional[PositiveInt] = Recipe(None, "Unset: as in training.", tasks=["classification"])
    ranker: Optional[RankerName] = Ranking(None, "Checked against the model, which knows its own head.")
    max_query_length: Optional[PositiveInt] = Ranking(None, "Tokens kept of a query. Unset: as in training.")
    max_document_length: Optional[PositiveInt] = Ranking(
        None, "Tokens kept of a document, over all its chunks. Unset: as in training."
    )
    backend: Literal["auto", BackendName] = Layout("auto", "Where to run.")
    precision: Literal["auto", Precision] = Layout("auto", "As for train, but on a CPU auto is float32.")
    xla: Optional[bool] = Layout(None, "As for train.")
    fused_kernels: bool = Layout(True, "As for train.", backends=["cpu"])
    threads: Optional[PositiveInt] = Layout(
        None, "The most threads in any pool on a CPU. Unset: one for each core.", backends=["cpu"], le=1024
    )

    prefix: Optional[str] = TextToText(None, "Put before every source. Unset: as in training.", group="Text to text")
    max_target_length: Optional[PositiveInt] = TextToText(
        None, "Tokens to generate at most. Unset: as in training, or 512."
    )
    num_beams: Optional[PositiveInt] = TextToText(None, "The width of the search. Unset: as in training.", le=64)

    doc_stride: Optional[NonNegativeInt] = Spans(
        None,
        "Tokens that the windows of a long text share. Unset: as in training.",
        group="Token classification and question answering",
    )
    max_answer_length: Optional[PositiveInt] = Answering(None, "Tokens of an answer. Unset: as in training, or 30.")
    no_answer_threshold: Optional[float] = Answering(
        None,
        "Give no answer if its logits lead the best span's by more than this. Unset: the model's, which is 0 if it "
        "learnt to give none.",
    )

    query_prefix: Optional[str] = Embedding(None, "Put before every query. Unset: the model's own.", group="Embedding")
    document_prefix: Optional[str] = Embedding(None, "Put before every passage. Unset: the model's own.")
    dimensions: Optional[PositiveInt] = Embedding(None, "Keep only so many of each vector's first dimensions.")
    pooling: Optional[Pooling] = Embedding(None, "Which tokens make the vector. Unset: as the model says, or the mean.")

    def as_run_options(self) -> Options:
        """The options of a run without training, from which a back end plans its layout."""
        shared = self.model_dump(include={"model", "backend", "precision", "xla", "fused_kernels"})
        return Options.model_validate({"do_training": False, **shared})


class EvaluateOptions(LoadOptions, _Input):
    """The options of `evaluate`: those of `load`, and the data to apply the model to."""

    target_file: OneOrMore = TextToText(list, "For evaluate, the references of a file of one source a line.")


class ExportOptions(_Model, _Input):
    """A saved model, where to write it as ONNX, and any labelled rows to compare the two on."""

    output: str = Output(..., "The folder to write.", group="Export")
    int8: bool = Output(False, "Weights in int8: a quarter of the size, and faster on a CPU.")


class PredictOptions(EvaluateOptions):
    """The options of `predict`: those of `evaluate`, a place for the predictions, and texts in place of a file."""

    output: Optional[str] = Output(
        None, "The .csv, .tsv or .jsonl file, or the TREC run, to write. Unset: standard output.", group="Predict"
    )
    overwrite: bool = Output(False, "Let --output replace a file that does not hold earlier predictions.")
    keep_columns: OneOrMore = Output(list, "Input columns to copy into the predictions.", tasks=[*ROW_TASKS, "ranking"])
    text: OneOrMore = Recipe(list, "One or more texts, in place of --input.", verbatim=True)
    text_pair: OneOrMore = Recipe(
        list,
        "For a model of pairs, the second text of each; for a question, its context.",
        tasks=["classification", "ranking", "question_answering"],
        verbatim=True,
    )


class EmbedOptions(LoadOptions, _Input):
    """As for `load`, with the texts to embed and a place for their vectors."""

    output: Optional[str] = Output(
        None, "The .npy, .parquet or .jsonl file to write. Unset: standard output.", group="Embed"
    )
    overwrite: bool = Output(False, "Let --output replace a file.")
    text: OneOrMore = Recipe(list, "One or more texts, in place of --input.", verbatim=True)
    kind: Optional[Literal["query", "document"]] = Recipe(None, "What the texts are, which chooses the model's prefix.")


class InspectOptions(FileFormatOptions):
    """The files to show, and how to read them."""

    files: FilesOrTables = Recipe(list, "The file or files to read, as training files.", group="Inspect")
    task: Optional[TaskName] = Recipe(None, "Unset: recognised from the file, as for train.")
    problem: Optional[Problem] = Recipe(None, "The kind of labels. Unset: inferred.")
    target_file: OneOrMore = TextToText(list, "The targets of a file of one source a line.")
    datafiles: OneOrMore = Ranking(list, "The texts of a file of candidates.")
    qrels: Optional[str] = Ranking(None, "The judgements of a file of candidates.")
    output: Optional[str] = Output(None, "A JSON Lines file to write all the examples to.")
    overwrite: bool = Output(False, "Let --output replace a file.")
    logging: LogLevel = Output("INFO", "How much to print.")

    def as_run_options(self) -> Options:
        """The options of a run that trains on the files, and holds nothing out."""
        data = self.model_dump(include={*FileFormatOptions.model_fields, "problem"}, exclude_unset=True)
        values = self.model_dump(include={"task", "datafiles", "qrels"}, exclude_defaults=True)
        if self.target_file:
            values = {"task": "text_to_text", **values, "train_target_file": self.target_file}
        only_training = {"do_validation": False, "do_test": False}
        return Options.model_validate({**values, **only_training, "data": {**data, "train_file": self.files}})
