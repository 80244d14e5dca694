"""What the verbs of `offsets.Jobs` are made of."""
