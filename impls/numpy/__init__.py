"""Plain formulas: the CPU baseline and, in float64, the reference."""
