"""The files of ranking."""

from pathlib import Path

import pytest

import pipetune
from pipetune.run.setup import set_up
from pipetune.tasks.ranking.runs import ranked
from pipetune.utilities.errors import UserError
from tests import kit
from tests.data_utils.file_samples import (
    CASES,
    as_csv,
    read_candidates,
    read_qrels,
    read_texts,
    save,
    save_parquet,
    save_records,
    warnings_in,
)


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("valid_run", "q6 Q0 d99 1 1 x", "valid_run, line 25: no data file has the doc 'd99'"),
        ("train_pairs", "q99 d1", "train_pairs, line 49: no data file has the query 'q99'"),
        ("valid_run", "q6 Q0 d1 1 1 x", "line 25: .*'d1' is a candidate for the query 'q6' already, in line 2"),
        ("valid_run", "q6 d1", "line 25 has 2 fields"),
        ("valid_run", "q1 Q0 d1 1 high x", "line 25: the score is 'high'"),
        ("qrels", "q1 0 d1", "qrels, line 25 has 3 fields"),
        ("qrels", "q1 0 d2 0", "line 25: .*another grade"),
        ("qrels", "q1 0 d1 0.5", "line 25: the grade is 0.5"),
        ("datafiles", "d9\tsome text", "datafiles, line 18 begins with"),
    ],
)
def test_a_bad_line_is_named(options, tmp_path, file, line, message):
    changes = kit.ranking(tmp_path)
    (tmp_path / file).write_text((tmp_path / file).read_text() + line)
    with pytest.raises(pipetune.UserError, match=message):
        set_up(options(**changes))


def test_files_saved_on_windows_read_the_same(options, tmp_path):
    changes = kit.ranking(tmp_path)
    expected = set_up(options(**changes)).task.fingerprint()
    for name, encoding in [("datafiles", "utf-16"), ("qrels", "utf-8-sig"), ("valid_run", "utf-8-sig")]:
        lines = [line.rstrip() for line in Path(changes[name]).read_text().splitlines()]  # drops the empty text's tab
        Path(changes[name]).write_bytes("\r\n".join(["", *lines, "", ""]).encode(encoding))
    assert set_up(options(**changes)).task.fingerprint() == expected


def test_beir_and_ms_marco_give_what_trec_s_files_give(tmp_path):
    assert read_qrels(str(CASES / "beir_qrels.tsv")) == read_qrels(str(CASES / "rank.qrels"))
    run, by_rank = (read_candidates(str(CASES / name)) for name in ("rank.run", "msmarco_run.tsv"))
    orders = [[row["document"] for row in ranked(each.scored(each.first_stage))] for each in (run, by_rank)]
    assert (run.pairs, orders[0]) == (by_rank.pairs, orders[1])
    expected = read_texts([str(CASES / "rank_texts.tsv")], [run])
    lines = "".join(f"{name}\t{text}\n" for name, text in expected[0].items())
    records = "".join(f'{{"_id": "{name}", "text": "{text}"}}\n' for name, text in expected[0].items())
    for queries in (
        save(tmp_path, lines, "queries.dev.tsv"),
        save(tmp_path, records, "queries.jsonl"),
        CASES / "rank_texts.tsv",
    ):
        for documents in ("beir_corpus.jsonl", "msmarco_collection.tsv"):
            assert read_texts([str(queries), str(CASES / documents)], [run]) == expected


def test_every_field_may_be_in_quotes(tmp_path):
    def enclosed(name):
        rows = [line.split("\t") for line in (CASES / name).read_text().splitlines()]
        return str(save(tmp_path, as_csv(rows, delimiter="\t", quoting=1), name))

    assert read_qrels(enclosed("beir_qrels.tsv")) == read_qrels(str(CASES / "rank.qrels"))
    run = read_candidates(enclosed("msmarco_run.tsv"))
    assert read_texts([enclosed("rank_texts.tsv")], [run]) == read_texts([str(CASES / "rank_texts.tsv")], [run])


def test_a_title_is_named_as_the_cause(tmp_path):
    def titled(name, title):
        return str(save(tmp_path, f"{title}\n{(CASES / name).read_text()}", name))

    with pytest.raises(UserError, match="line 1 begins with 'Texts'"):
        read_texts([titled("rank_texts.tsv", "Texts")], [read_candidates(str(CASES / "rank.run"))])
    with pytest.raises(UserError, match="line 2 has 3 fields, unlike line 1"):
        read_candidates(titled("msmarco_run.tsv", "My run"))


@pytest.mark.parametrize("kind", ["", "doc\t"])
def test_a_further_cell_after_a_text_needs_the_option(tmp_path, kind):
    path = save(tmp_path, f"{kind}a\tIt is late\t2019\n{kind}b\tIt is wrong\t2021\n", "collection.tsv")
    text = "3" if kind else "2"
    with pytest.raises(UserError, match=f"(?s)line 1 has several cells after its id.*If cell {text} is the text"):
        documents_in(tmp_path, path)
    own = {"collection.tsv": {"text_columns": [text]}}
    assert documents_in(tmp_path, path, per_file=own) == {"a": "It is late", "b": "It is wrong"}


def test_the_encoding_option_reaches_every_file(tmp_path):
    run = read_candidates(save(tmp_path, "я Q0 ж 1 2.5 x\n".encode("cp1251"), "run"), encoding="cp1251")
    assert read_qrels(save(tmp_path, "я 0 ж 1\n".encode("cp1251"), "qrels"), encoding="cp1251") == {"я": {"ж": 1}}
    texts = save(tmp_path, "query\tя\tгде\ndoc\tж\tтут\n".encode("cp1251"), "texts")
    assert read_texts([texts], [run], encoding="cp1251") == ({"я": "где"}, {"ж": "тут"})


def test_an_id_with_two_texts_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 3: the doc 'a' has another text"):
        documents_in(tmp_path, save(tmp_path, "a\tone\nb\ttwo\na\tthree\n", "collection.tsv"))


DOCUMENTS = {"a": 'The "blue" parcel, late again', "b": "The bill is wrong"}


def documents_in(folder, path, **options):
    run = read_candidates(str(save(folder, "1 a\n1 b\n", "pairs")))
    return read_texts([str(save(folder, "1\twhere is it\n", "queries.tsv")), str(path)], [run], **options)[1]


@pytest.mark.parametrize("keys", [("_id", "Text"), ("doc_id", "body"), ("ID", "abstract")])
def test_a_corpus_may_have_other_usual_keys(tmp_path, caplog, keys):
    records = [{"title": "Mail", "url": "a/b", **dict(zip(keys, item))} for item in DOCUMENTS.items()]
    expected = {name: f"Mail {text}" for name, text in DOCUMENTS.items()}
    assert documents_in(tmp_path, save_records(tmp_path, records)) == expected
    assert not warnings_in(caplog)


def test_prose_of_an_unusual_name_beside_a_title_needs_the_option(tmp_path):
    path = save_records(tmp_path, [{"_id": name, "title": "Mail", "story": text} for name, text in DOCUMENTS.items()])
    with pytest.raises(UserError, match="the text in 'story' is not used"):
        documents_in(tmp_path, path)
    own = {path.name: {"text_columns": ["title", "story"]}}
    assert documents_in(tmp_path, path, per_file=own)["b"] == "Mail The bill is wrong"


def test_texts_may_be_in_any_table(tmp_path):
    rows = list(DOCUMENTS.items())
    for path in (
        save(tmp_path, as_csv(rows, delimiter="\t"), "from_excel.tsv"),
        save(tmp_path, as_csv([("text", "docid"), *(row[::-1] for row in rows)], delimiter=";"), "named.csv"),
        save(tmp_path, as_csv(rows), "bare.csv"),
        save(
            tmp_path, as_csv([("item_id", "url", "body"), *((a, "a/b", b) for a, b in rows)], delimiter="\t"), "t.tsv"
        ),
        save_parquet(tmp_path, {"_id": list(DOCUMENTS), "text": list(DOCUMENTS.values())}),
    ):
        assert documents_in(tmp_path, path) == DOCUMENTS


def test_a_text_keeps_quotes_of_its_own(tmp_path):
    path = save(tmp_path, 'a\t"To be"\nb\t"Yes" or "no"\n', "collection.tsv")
    assert documents_in(tmp_path, path) == {"a": '"To be"', "b": '"Yes" or "no"'}


@pytest.mark.parametrize(
    "content",
    [
        "q, a, 1\nq, b, 2\n",
        "qid,docid,rel\n,,\nq,a,1\nq,b,2\n,,\n",
        "topic_id,doc_id,relevance\nq,a,1\nq,b,2\n",
        "qid\tdocid\trelevance\titeration\nq\ta\t1\t0\nq\tb\t2\t0\n",
        "Score;Corpus ID;Query ID\n1;a;q\n2;b;q\n",
        "query iteration document grade\nq 0 a 1\nq 0 b 2\n",
        "query id doc id relevance\nq a 1\nq b 2\n",
        "qid docid rel\nq 0 a 1\nq 0 b 2\n",
        "qid\tdocid\tdocno\tlabel\tquery\nq\t0\ta\t1\twhere is it\nq\t1\tb\t2\twhere is it\n",
    ],
)
def test_judgements_follow_their_header(tmp_path, content):
    assert read_qrels(str(save(tmp_path, content))) == {"q": {"a": 1, "b": 2}}


@pytest.mark.parametrize(("name", "best"), [("score", "a"), ("rank", "b")])
def test_a_run_s_header_tells_scores_from_ranks(tmp_path, name, best):
    run = read_candidates(str(save(tmp_path, f"qid\tdocid\t{name}\nq\ta\t2\nq\tb\t1\n")))
    assert next(ranked(run.scored(run.first_stage)))["document"] == best


def test_triples_are_named_as_a_possible_cause(tmp_path, caplog):
    path = save(tmp_path, "1\t101\t205\n2\t102\t207\n")
    with pytest.raises(UserError, match="MS MARCO's triples"):
        read_candidates(path)
    assert read_candidates(path, run_values="score").first_stage == [205, 207]
    with pytest.raises(UserError, match="MS MARCO's triples"):
        read_candidates(str(save(tmp_path, "1\t101\t205\n1\t101\t207\n")))


def test_one_file_s_records_give_queries_or_documents_by_its_name(tmp_path):
    records = [{"id": "1", "question": "where is it", "text": None, "passage": "It is late"}]
    paths = [str(save_records(tmp_path, records, name)) for name in ("questions.jsonl", "corpus.jsonl")]
    run = read_candidates(str(save(tmp_path, "1 1\n", "pairs")))
    assert read_texts(paths, [run]) == ({"1": "where is it"}, {"1": "It is late"})


def test_a_total_below_judgements_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 3 has nothing under 'corpus-id'"):
        read_qrels(str(save(tmp_path, "query-id\tcorpus-id\tscore\nq\ta\t1\nTotal\t\t1\n")))
