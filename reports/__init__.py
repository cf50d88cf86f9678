"""Drawing records as tables, charts and HTML."""
