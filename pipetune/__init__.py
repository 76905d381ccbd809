"""Fine-tune BERT and its relatives as a pipeline of stages."""
