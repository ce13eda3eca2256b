"""Which variables keep tensors, arrays and DataFrames alive."""
