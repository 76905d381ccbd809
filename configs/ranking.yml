# Re-ranks passages for household questions, with CEDR's recipe on a small encoder and short epochs.
task: ranking
ranker: vanilla_bert
model: sentence-transformers/all-MiniLM-L6-v2

datafiles: samples/household/texts.tsv
qrels: samples/household/qrels.txt
train_pairs: samples/household/train.run
valid_run: samples/household/validation.run

pairs_per_epoch: 64 # CEDR has 512, at most 100 epochs, and a patience of 20
num_epochs: 5
global_batch:
  size: 16

optimizer_opts:
  weight_decay_rate: 0
  max_grad_norm: 0
  learning_rate:
    schedule_name: constant
    max_learning_rate: 2e-5
    head_learning_rate: 1e-3
