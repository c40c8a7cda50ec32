"""The decorators that compile functions with Numba.

Only a `kernel` may allocate arrays. The others work in arrays that their caller has allocated, so
Numba keeps no reference counts, which cost more than the arithmetic of small loops.
"""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.extending import register_jitable

import banditstream_schemas

_SHARED_DIRECTORIES = Path(__file__).parent, Path(banditstream_schemas.__file__).parent
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},  # allows vectorized sums, and keeps NaN and infinity
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from Python, and cache the machine code on disk.

    An `in_place_kernel` or a `subroutine` must not call one that returns an array.
    """
    return _compile_with_cache(function, _OPTIONS | {"_nrt": True})


def in_place_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `kernel`, for a `function` that allocates no array."""
    return _compile_with_cache(function, _OPTIONS)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` into each kernel that calls it."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Expand `function` in its callers before types are inferred.

    It may return a view. It also saves the pass in which LLVM would optimize all its callees again.
    """
    return cast(Function, numba.njit(inline="always")(function))


def _compile_with_cache[Function: Callable[..., Any]](
    function: Function, options: dict[str, Any]
) -> Function:
    """Numba validates its cache only against the kernel's own file, not those of its callees.

    It names the cache files after `__qualname__`, so that gets a digest of all that a kernel may
    use: its own package, the model and the schemas.
    """
    directories = Path(inspect.getfile(function)).parent, *_SHARED_DIRECTORIES
    digest = hashlib.sha256(b"".join(map(_hash_sources, directories)))
    function.__qualname__ += f"_{digest.hexdigest()[:12]}"
    return cast(Function, numba.njit(cache=True, **options)(function))


@cache
def _hash_sources(directory: Path) -> bytes:
    sources = (path.read_bytes() for path in sorted(directory.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).digest()
