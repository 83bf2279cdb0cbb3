"""A gateway: any stack of layers under programs that use the vendors' own APIs."""

from ._gateway import Gateway

__all__ = ["Gateway"]
