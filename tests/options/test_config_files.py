"""Reading configs, and laying one over another."""

import json

import pytest

import pipetune
from pipetune.options.config_files import SHIPPED
from tests.options.loaders import from_flags, from_text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    options = from_text(tmp_path, "name: café\r\nseed: 010\r\nwandb_tags: [no, 1.10]\r\n", encoding=encoding)
    assert (options.name, options.seed, options.wandb_tags) == ("café", 10, ["no", "1.10"])


def test_paths_are_found_beside_the_config(tmp_path):
    (tmp_path / "rows.csv").touch()
    options = from_text(tmp_path, json.dumps({"data": {"train_file": "rows.csv"}}), "config.json")
    assert options.data.train_file == [str(tmp_path / "rows.csv")]


def test_own_data_on_the_command_line_retires_the_configs_files():
    data = from_flags("--data.train-file", "mine.csv", config="quickstart.yml").data
    assert (data.train_file, data.validation_file, data.test_file) == (["mine.csv"], [], [])


def test_a_config_without_training_data_keeps_its_test_file_when_a_flag_adds_some(tmp_path):
    (tmp_path / "test.csv").touch()
    (tmp_path / "names.yml").write_text("data: {classes: [a, b], test_file: test.csv}")
    data = from_flags("--data.train-file", "mine.csv", config=str(tmp_path / "names.yml")).data
    assert (data.train_file, data.test_file) == (["mine.csv"], [str(tmp_path / "test.csv")])


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yml")), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    assert pipetune.load_options(path.name).name == path.stem


def test_the_files_of_later_phases_are_found_beside_the_config(tmp_path):
    (tmp_path / "rows.csv").touch()
    options = from_text(tmp_path, "later_phases: [{train_file: rows.csv}]")
    assert options.later_phases[0].train_file == [str(tmp_path / "rows.csv")]


def test_yaml_s_merge_keys_are_read(tmp_path):
    phases = "later_phases:\n- &first {train_file: a.csv, num_epochs: 2}\n- {<<: *first, train_file: b.csv}\n"
    second = from_text(tmp_path, phases).later_phases[1]
    assert (second.train_file, second.num_epochs) == (["b.csv"], 2)
