"""The tasks and the layouts that this back end is tested on."""

from tests import kit, pairs
from tests.kit import exact

# name -> (options, changes to the plan). Only a shortage of memory makes the planner shard the weights.
LAYOUTS = {
    "one device": ({}, {}),
    "replicas": (exact(replicas=8), {}),
    "stages": (exact(3), {}),
    "stages and replicas": (exact(2, replicas=4), {}),
    "sharded moments": ({**exact(replicas=4, grad_acc_steps_per_replica=2), "shard_optimizer_state": True}, {}),
    "sharded weights and recomputation": ({**exact(replicas=4), "enable_recomputation": True}, {"sharding": "all"}),
    "sharded weights in stages": (exact(2, replicas=2), {"sharding": "all"}),
}
TASKS = ["classification", "vanilla_bert", "t5", "windows", "regression", "multi_label", "flan_t5"]
TASKS += ["cedr_knrm", "cedr_pacrr", "cedr_drmm"]
XLM_R_LARGE = {
    **{"model_type": "xlm-roberta", "vocab_size": 250002, "hidden_size": 1024, "num_hidden_layers": 24},
    **{"num_attention_heads": 16, "intermediate_size": 4096, "max_position_embeddings": 514, "type_vocab_size": 1},
}
_PAIRS = {"triplets": {"negatives": 1}, "scored_pairs": {"scored": True}}
_LABELS = {"regression": (0.5, 1.25, 3.5), "multi_label": ('["a"]', '["a", "b"]', '["c"]')}


def task_options(task, folder):
    if task in _LABELS:
        folder.mkdir(exist_ok=True)
        rows = kit.write_rows(folder / "rows.csv", kit.made_up_rows(19, seed=4, classes=_LABELS[task]))
        return {"data.train_file": rows, "data.validation_file": []}
    if task in _PAIRS:
        return {**pairs.embedding(folder, **_PAIRS[task]), "dimensions": [8]}
    if task == "token_classification":
        return kit.tagging(folder)
    if task == "question_answering":
        return kit.answering(folder)
    if task in ("t5", "flan_t5"):
        return kit.text_to_text(folder, flan=task == "flan_t5")
    if task in ("classification", "windows"):
        return {"max_seq_length": 8, "long_texts": "windows"} if task == "windows" else {}
    return {**kit.ranking(folder, task), "pairs_per_epoch": 19}
