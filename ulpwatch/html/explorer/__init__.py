"""The data behind the heatmap explorer, whose script is templates/static/explorer.js.

`planes` says which elements are drawn where, `layers` computes their values, and `embedding` encodes them.
"""
