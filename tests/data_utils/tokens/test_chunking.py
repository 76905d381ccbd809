import pytest

from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.streaming import stream_split
from pipetune.data_utils.splits.text_pairs import PairReader
from pipetune.data_utils.tokens.chunking import MOST_CHARACTERS, bounded_chunks
from tests import kit


def test_a_chunk_ends_at_either_limit():
    rows = ["a"] * 5 + ["b" * MOST_CHARACTERS] + ["c"]
    assert [len(chunk) for chunk in bounded_chunks(rows, 4, len)] == [4, 2, 1]


@pytest.mark.slow
def test_long_rows_are_streamed_a_few_at_a_time(tmp_path):
    texts = [f"{number} " + "red river " * 10_000 for number in range(40)]
    table = kit.write_rows(tmp_path / "a.csv", [{"text": text} for text in texts])
    (tmp_path / "a.txt").write_text("\n".join(texts))
    lines = PairReader(Reading()).stream([str(tmp_path / "a.txt")], [], "ignored", "--target-file")
    for chunks in (stream_split([table], Reading()), lines):
        assert [len(chunk) for chunk in chunks] == [10] * 4
