"""From a file or a table to checked examples. It needs no model."""
