"""One class for each kind of destination."""
