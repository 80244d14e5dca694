"""One module per suite. Each has `run(lab)`, which yields reports."""
