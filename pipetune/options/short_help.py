"""What `--help` prints: the everyday flags, on one screen of 24 lines of 80 columns. `--help-all` is generated."""

OVERVIEW = """\
usage: pipetune COMMAND [flags]

  train     Fine-tune, validate, test and save
              pipetune train --data.train-file tickets.csv
  tune      Search a few settings, and train the best; takes the flags of train
  inspect   Show how a file is read, and its first examples
              pipetune inspect tickets.csv
  predict   Apply a model
              pipetune predict --model DIR --input FILE --output FILE
  evaluate  Score a model on labelled data
              pipetune evaluate --model DIR --input FILE
  embed     Turn texts into vectors
              pipetune embed --model DIR --input FILE --output FILE.npy
  compare   Set the options and scores of runs side by side
              pipetune compare RUN RUN
  export    Write a model as ONNX
              pipetune export --model DIR --output DIR [--int8]
  serve     Answer HTTP requests with a model
              pipetune serve --model DIR

`pipetune COMMAND --help` shows a command's usual flags, and --help-all the
rest. `pipetune --version` prints the version."""

TRAIN = """\
usage: pipetune train [--config FILE] [--OPTION VALUE ...]

Fine-tune, validate, test and save. A flag beats the config.

  --data.train-file FILE       CSV, TSV, JSON, Parquet or XLSX with labels
  --data.validation-file FILE  Unset: a part of the training rows
  --data.test-file FILE        Rows to predict, and to score if labelled
  --data.text-columns NAME...  One column, or two for pairs. Unset: detected
  --data.label-column NAME     Unset: detected
  --keep-columns NAME...       Input columns to copy into the predictions
  --config FILE                YAML or JSON, or a shipped one: quickstart.yml
  --model NAME                 A folder or a Hub name. Unset: a small one
  --lr X                       The peak learning rate
  --batch-size N               Examples per update
  --epochs X                   Passes over the data
  --seed N                     Fixes the data order, new weights and dropout
  --folds N                    Cross-validate over this many parts of the rows
  --output-dir DIR             Where each run gets a folder [runs]
  --resume RUN                 Continue a run
  --dry-run                    Check the options and the data, and stop
  --version                    Print the version
  --help-all                   Every flag: tasks, optimizers, hardware, wandb"""

TUNE = """\
usage: pipetune tune [--trials N] [--config FILE] [--OPTION VALUE ...]

Search the learning rate, the epochs and the batch size, and end in an ordinary
run. The defaults stay unless a trial beats them by more than noise.

  --trials N                   Settings to try, the defaults first [12]
  --data.train-file FILE       CSV, TSV, JSON, Parquet or XLSX with labels
  --data.validation-file FILE  The rows that choose. Unset: some training rows
  --data.test-file FILE        Read by the final run alone
  --lr X                       Fixes the learning rate, so it is not searched
  --epochs X                   The same for the epochs
  --batch-size N               The same for the batch size
  --resume RUN                 Continue a search
  --help-all                   Every flag of train"""

INSPECT = """\
usage: pipetune inspect FILE... [--output FILE.jsonl]

Show how a training file is read, and its first examples. No model is needed.

  --output FILE                Write all the examples, as JSON Lines
  --overwrite                  Let --output replace a file
  --task NAME                  Unset: recognised from the file
  --data.text-columns NAME...  One column, or two for pairs. Unset: detected
  --data.label-column NAME     Unset: detected
  --data.encoding NAME         Unset: detected
  --help-all                   Every flag: formats, labels, ranking, T5"""

PREDICT = """\
usage: pipetune predict --model DIR --input FILE [--output FILE]
       pipetune predict --model DIR --text TEXT...

Apply a fine-tuned model. Rows keep their ids and their order.

  --model DIR             A run, a saved model, an ONNX folder or a Hub name
  --input FILE...         CSV, TSV, JSON, Parquet, XLSX, or one text a line
  --output FILE           A .csv, .tsv or .jsonl file. Unset: standard output
  --text TEXT...          Texts, in place of --input
  --text-pair TEXT...     For a model of pairs, the second text of each
  --text-columns NAME...  Unset: as in training, or detected
  --id-column NAME        The column that names each row. Unset: detected
  --keep-columns NAME...  Input columns to copy into the predictions
  --help-all              Every flag: file formats, hardware, ranking, T5"""

EVALUATE = """\
usage: pipetune evaluate --model DIR --input FILE

Score a model, and print JSON.

  --model DIR             A run, a saved model, an ONNX folder or a Hub name
  --input FILE...         CSV, TSV, JSON, Parquet or XLSX with labels
  --text-columns NAME...  Unset: as in training, or detected
  --label-column NAME     Unset: as in training, or detected
  --help-all              Every flag: file formats, hardware, ranking, T5"""

EMBED = """\
usage: pipetune embed --model DIR --input FILE [--output FILE]
       pipetune embed --model DIR --text TEXT...

Turn texts into vectors, in the order of the input.

  --model DIR             A run folder, an ONNX folder or a Hub name
  --input FILE...         CSV, TSV, JSON, Parquet, XLSX, or one text a line
  --output FILE           In .npy, .parquet or .jsonl. Unset: standard output
  --overwrite             Let --output replace a file
  --text TEXT...          Texts, in place of --input
  --kind KIND             query or document, which chooses the model's prefix
  --dimensions N          Keep only the first N dimensions of each vector
  --text-columns NAME...  One column, or a title and a body. Unset: detected
  --id-column NAME        The column that names each row. Unset: detected
  --help-all              Every flag: prefixes, file formats, hardware"""

EXPORT = """\
usage: pipetune export --model DIR --output DIR [--int8] [--input FILE]

Write model.onnx, the config and the tokenizer, and check them.

  --model DIR      A run folder, a saved model or a Hub name
  --output DIR     The folder to write
  --int8           Weights in int8: a quarter of the size, and faster on a CPU
  --input FILE...  Labelled rows on which to compare the scores of the two
  --help-all       Every flag, with those for file formats"""

SERVE = """\
usage: pipetune serve --model DIR [--host ADDRESS] [--port N] [--api-key KEY]

Answer HTTP requests with a model, for curl and for the clients of OpenAI,
Cohere and Hugging Face. It prints a request to try.

  --model DIR     A run, a saved model, an ONNX folder or a Hub name
  --host ADDRESS  0.0.0.0 lets other machines in, and needs a key [127.0.0.1]
  --port N        0 takes any free port [8080]
  --api-key KEY   Required of every caller. Unset: PIPETUNE_API_KEY, or none
  --threads N     Unset: one for each core
  --help-all      Every flag: limits, batching, hardware, long texts"""

COMPARE = """\
usage: pipetune compare RUN...

Print the options that differ between run folders beside their scores, and say
whether a difference is more than noise."""
