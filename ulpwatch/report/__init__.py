"""The result of a comparison: its fields (`model`), statistics, heatmap and wording (`summary`)."""
