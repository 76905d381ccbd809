"""Fine-tune BERT for sequence classification. The same as `pipetune train`; see --help."""

import sys

from pipetune.cli import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
