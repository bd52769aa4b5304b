"""A reader for each kind of source. Each returns a `Catalog`, and `sources` chooses among them."""
