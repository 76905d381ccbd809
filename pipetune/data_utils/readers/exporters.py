"""The records of Label Studio, of early doccano and of chat models, which wrap a text and its label in more."""

from __future__ import annotations

from typing import Any, Iterator

from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.json_files import records_table
from pipetune.data_utils.readers.table import Table
from pipetune.utilities.errors import UserError

ANNOTATION_LISTS = ("annotations", "completions")
MESSAGE_LISTS = ("messages", "conversations", "conversation")
_ANSWER_TYPES = ("choices", "taxonomy", "rating", "number", "text")  # of a whole text, as opposed to a span
_SYSTEM_ROLES = ("system", "developer")
_MODEL_ROLES = ("assistant", "gpt", "model")


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def column_named(table: Table, names: tuple[str, ...]) -> int:
    """Returns the first of these columns, one of which the table's exporter always writes."""
    name = next((name for name in names if table.find(name)), names[0])
    return table.find_all([name], "--data.exporter")[0]


def _finished(annotations: Any) -> list[dict[str, Any]]:
    """Returns the annotations that count: those marked as ground truth, or else all that were not skipped."""
    done = [each for each in objects_in(annotations) if not (each.get("was_cancelled") or each.get("skipped"))]
    return [each for each in done if each.get("ground_truth")] or done


def _answer(value: dict[str, Any]) -> Any:
    kind = next((kind for kind in _ANSWER_TYPES if kind in value), "")
    answer = value.get(kind)
    if not isinstance(answer, list):
        return answer
    names = sorted("/".join(map(str, item)) if isinstance(item, list) else str(item) for item in answer)
    return "\n".join(names) if kind == "text" else names


def _answers(annotation: dict[str, Any]) -> dict[str, Any]:
    """Returns what each control says: its answer about the whole text, or the list of the regions that it marks."""
    answers: dict[str, Any] = {}
    regions: dict[str, list[Any]] = {}
    for result in objects_in(annotation.get("result")):
        control = str(result.get("from_name", "label"))
        for value in objects_in([result.get("value")]):
            if "start" in value:
                regions.setdefault(control, []).append(value)
            elif _answer(value) is not None:
                answers[control] = _answer(value)
    return {**answers, **regions}


def unwrap_label_studio(table: Table) -> Table:
    """Gives the full export a row for each annotation and a column for each control, as the short exports have."""
    annotations = column_named(table, ANNOTATION_LISTS)
    kept = [column for column, name in enumerate(table.names) if name.partition(".")[0] in ("id", "data", "meta")]
    records = []
    controls: set[str] = set()
    for number, values in table.rows:
        task = {table.names[column]: values[column] for column in kept}
        finished = _finished(values[annotations])
        for position, annotation in enumerate(finished):
            answers = _answers(annotation)
            controls.update(answers)
            records.append((number, {**task, "annotation_id": annotation.get("id", position), **answers}))
        if not finished:
            records.append((number, {**task, "annotation_id": None}))
    unwrapped = records_table(table.origin, table.spec, lambda: records)
    unwrapped.answers = sorted({column for control in controls for column in unwrapped.find(control)})
    return unwrapped


def unwrap_doccano(table: Table) -> Table:
    """Adds a column with the classes that early versions wrap in an object each."""
    annotations = column_named(table, ANNOTATION_LISTS)
    rows = (
        (number, [*values, [each.get("label") for each in objects_in(values[annotations])] or None])
        for number, values in table.rows
    )
    return Table(table.origin, table.spec, [*table.names, "label"], rows)


def _turns(place: str, messages: Any) -> Iterator[tuple[str, str]]:
    """Yields the role and the text of each message, in OpenAI's names or in ShareGPT's."""
    for message in objects_in(messages):
        content = message.get("content", message.get("value"))
        parts = objects_in(content)
        if not all("text" in part for part in parts):
            raise UserError(f"{place}: a message holds something other than text, such as an image. Remove that part.")
        text = "\n".join(cell_text(part["text"]) for part in parts) if parts else cell_text(content)
        yield name_key(cell_text(message.get("role", message.get("from")))), text


def _chat_values(place: str, messages: Any) -> list[str | None]:
    turns = list(_turns(place, messages))
    system = [text for role, text in turns if role in _SYSTEM_ROLES]
    spoken = [(role, text) for role, text in turns if role not in _SYSTEM_ROLES]
    answer = spoken.pop()[1] if spoken and spoken[-1][0] in _MODEL_ROLES else None
    return ["\n".join(system), "\n".join(text for _, text in spoken), answer]


def unwrap_chat(table: Table) -> Table:
    """The model's last message is the label, and the conversation before it is the text."""
    messages = column_named(table, MESSAGE_LISTS)
    rows = (
        (number, [*values, *_chat_values(table.origin.at(number), values[messages])]) for number, values in table.rows
    )
    unwrapped = Table(table.origin, table.spec, [*table.names, "system", "text", "assistant"], rows)
    unwrapped.answers = table.find("label") or [len(unwrapped.names) - 1]
    return unwrapped
