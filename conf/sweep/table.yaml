description: The shapes in your CSV, given as sweep.path=FILE
path: ""
