"""Fine-tune BERT for sequence classification. The same as `pipetune train`; see --help."""

import sys

from pipetune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
