"""Charts: `plan` chooses them from the records, `model` says what each holds, and `draw` makes the PNG."""
