from tests.support.dra import dra

__all__ = ["dra"]
