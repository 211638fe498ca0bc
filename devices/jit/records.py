"""Records that Python hands to a kernel: NamedTuples whose fields are eight bytes each."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, get_type_hints

import numpy as np

# Addresses. Reals and Complexes have the precision of the state.
Integers = Annotated[int, "integers"]
Reals = Annotated[int, "reals"]
Complexes = Annotated[int, "complexes"]
Doubles = Annotated[int, "doubles"]
RealLanes = Annotated[int, "real lanes"]
ComplexLanes = Annotated[int, "complex lanes"]
DoubleLanes = Annotated[int, "double lanes"]


@cache
def _dtype_of(record: Any) -> np.dtype[Any]:
    hints = get_type_hints(record)
    return np.dtype([(name, "f8" if hint is float else "i8") for name, hint in hints.items()])


def pack(record: Any, items: Sequence[tuple[Any, ...]]) -> np.ndarray:
    """Lay records out as the kernels read them."""
    return np.array(items, _dtype_of(record))
