from tests.conftest import checkpoint, isolated, metadata

__all__ = ["checkpoint", "isolated", "metadata"]
