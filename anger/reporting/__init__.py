"""Tables, plots, TensorBoard summaries and HTML reports."""
