"""What may be shown of options and configs."""

import pipetune
from pipetune.options.publishing import hub_name, publishable_options, without_file_names, without_paths

COMMIT = "a" * 40


def test_only_a_pinned_name_that_is_no_folder_is_the_hubs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert hub_name(f"acme/bert@{COMMIT}") == "acme/bert"
    assert hub_name("a/folder_that_has_gone") is None
    assert hub_name(f"/gone/bert@{COMMIT}") is None
    (tmp_path / f"acme/bert@{COMMIT}").mkdir(parents=True)
    assert hub_name(f"acme/bert@{COMMIT}") is None


def test_numbers_choices_and_hub_models_are_published_and_no_other_text():
    public = {"task": "text_to_text", "model": f"acme/t5@{COMMIT}", "seed": 3, "dropout": None, "wandb_tags": ["a"]}
    private = {"prefix": "for Acme: ", "tokenizer": "/home/ann/t5", "name": "acme", "output_dir": "acme"}
    data = {"validation_fraction": 0.2, "sheet": "Acme", "tag_names": ["O"], "class_weights": {"acme": 2}}
    published = publishable_options({**public, **private, "data": data})
    assert published == {**public, "data": {"validation_fraction": 0.2}}


def test_sentences_that_name_a_file_are_left_out():
    options = pipetune.load_options(model="runs/acme/model", data={"train_file": "/home/ann/acme.csv"})
    sentences = ["The model has learnt nothing.", "It began as runs/acme/model.", "Rows of acme.csv were left out."]
    assert without_file_names(sentences, options) == sentences[:1]


def test_a_config_loses_its_paths_and_keeps_labels_and_tokens_that_look_like_them():
    kept = {"id2label": {"0": "/person/actor"}, "sep_token": "/s", "hidden_size": 8, "use_cache_file": True}
    paths = {"name_or_path": "bert", "cache_dir": "cache", "trained_on": ["/home/ann/a.csv"], "log": "C:\\ann\\log"}
    config = {**kept, **paths, "encoder": {"_name_or_path": "~/bert", "layers": 2}}
    assert without_paths(config) == {**kept, "encoder": {"layers": 2}}
