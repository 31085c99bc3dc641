"""One small module for each harness, on the public client only. Importing this loads none of them."""

import contextlib
from collections.abc import Iterator


def missing(extra: str) -> str:
    return f"this needs the {extra} extra: pip install 'sandboxd[{extra}]'"


@contextlib.contextmanager
def requires(extra: str) -> Iterator[None]:
    """Around a harness's imports, so that their failure names the remedy."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{error}; {missing(extra)}", name=error.name) from error
