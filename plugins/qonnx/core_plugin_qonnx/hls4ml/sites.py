"""Questions about sites that several handlers ask."""

from core import UnsupportedError
from core.backend import Site

AS_IMAGE = (
    "Treat the sequence as an image of width 1: pass `x.unsqueeze(-1)` to the model, and use the 2-D layers, "
    "with kernels of shape (k, 1)."
)
KEEP_LENGTH = "Keep the sequence's length with `stride=1` and no pool, or end the model before this layer."


def require_rank(site: Site, *ranks: int, remedy: str = "") -> None:
    shape = site.input_shapes[0]
    if len(shape) not in ranks or shape[0] != 1:
        dims = " or ".join(map(str, ranks))
        cause = f"for one sample its input has the shape {tuple(shape)}, which hls4ml cannot take here."
        raise UnsupportedError(cause, remedy or f"Give it {dims} dimensions, of which the first is the batch.")


def connected(site: Site) -> set[Site]:
    """All sites that can be reached from this one, in either direction."""
    found, pending = {site}, [site]
    while pending:
        each = pending.pop()
        new = {other for other in (*each.producers, *each.users) if other is not None} - found
        found |= new
        pending += new
    return found
