"""`python -m benchmarks gpu`: `report.py` is the command, and `kernels.py` and `models.py` write its sections."""
