"""Charts: `plan` chooses them, `build` fills the `model` of each from the records, and `draw` makes its figure."""
