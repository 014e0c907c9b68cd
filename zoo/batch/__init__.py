"""`zoo batch`: a file of requests to a file of results, which can be resumed."""
