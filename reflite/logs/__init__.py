"""A log's text, read into claims that can be tested."""
