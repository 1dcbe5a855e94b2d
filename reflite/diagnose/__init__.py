"""Tools that find what is wrong. They return data and print nothing."""
