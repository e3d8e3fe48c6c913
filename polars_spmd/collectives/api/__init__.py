"""The communicator and its ID scopes, as programs and the query engine call them."""
