"""A slow float64 model of the sampling rules, and the batches that are checked against it.

`request`, `edits`, `filters`, `noise` and `row` are the model. They use NumPy alone and share no
code with samedraw. `scenarios` makes inputs, `engine` runs them, and `compare` judges the results.
"""
