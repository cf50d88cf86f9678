"""The reference study: `make study` measures it in parts, and publishes it. docs/study.md describes it."""
