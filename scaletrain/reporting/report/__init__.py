"""The HTML page that `scaletrain report` writes."""
