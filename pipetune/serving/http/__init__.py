"""`pipetune serve`: a model behind the HTTP routes that existing clients speak."""
