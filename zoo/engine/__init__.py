"""Generation with continuous batching. `step.py` has one step, and `driver.py` the threads that take steps."""
