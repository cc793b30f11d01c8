"""The heatmap explorer's data: any window of any view, at any zoom."""
