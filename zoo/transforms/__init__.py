"""What is done to a built network from outside: quantisation and streaming."""
