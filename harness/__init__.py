"""Measuring: cases, scheduling, workers and records. Workers import this package, so it imports nothing."""
