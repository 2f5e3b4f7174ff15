"""Keeping compiled programs on disk, so that a later process starts sooner."""

import contextlib
import hashlib
import os
import platform
import re
import warnings
from pathlib import Path

import jax
import platformdirs

MOST_BYTES = 2**29


def cache_programs(folder: str | os.PathLike[str] | None = None) -> Path | None:
    """Keep what JAX compiles on disk, so that later processes need not compile it again.

    Call it once, before the first computation. The commands and the notebooks do. It does nothing
    if JAX already has a cache, as from `JAX_COMPILATION_CACHE_DIR`, which is then neither pruned
    nor split. It also does nothing with `JAX_ENABLE_COMPILATION_CACHE=false` in the environment.

    Each call drops the programs that were used longest ago, down to 512 MB, and any that a full
    disk or a killed job cut short. An unwritable cache costs time and nothing else.

    Args:
        folder: Where to keep them: by default `lmtheory` in your cache folder. Each kind of
            processor gets a folder inside it, as machines often share a home.

    Returns:
        The folder that JAX will use, or None if there is none.

    For example, at the top of a script:

        lt.cache_programs()
    """
    if not jax.config.jax_enable_compilation_cache:  # pyright: ignore[reportAttributeAccessIssue]
        return None
    if theirs := jax.config.jax_compilation_cache_dir:  # pyright: ignore[reportAttributeAccessIssue]
        return Path(theirs)
    root = platformdirs.user_cache_path("lmtheory") if folder is None else Path(folder).expanduser()
    own = root / f"programs-{_processor()}"
    try:
        own.mkdir(0o700, parents=True, exist_ok=True)  # Whoever can write here can run code.
    except OSError:
        return None
    _drop_damaged(own)
    _prune(root)
    jax.config.update("jax_compilation_cache_dir", str(own))
    # By default JAX keeps only programs that took a second to compile, and many here take less.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    ignore_cache_errors()
    return own


def ignore_cache_errors() -> None:
    """A program that another process is still writing is compiled again, which is no news."""
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _processor() -> str:
    """Machine code for one processor can be an illegal instruction on another."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text() if info.exists() else f"model name {platform.processor()}"
    found = sorted(set(re.findall(r"^(?:model name|flags|Features).*", lines, re.MULTILINE)))
    return f"{platform.machine()}-{hashlib.sha256(repr(found).encode()).hexdigest()[:12]}"


def _drop_damaged(folder: Path) -> None:
    """JAX never writes over a file that it cannot read, so that program would miss for ever.

    Each file is read once, by the first call after it was written.
    """
    from jax._src.compilation_cache import decompress_executable  # It picks the codec.

    with contextlib.suppress(OSError):
        # The stamp is set by the file system's clock, which on a cluster may not be ours.
        stamp, started = folder / "checked", folder / f"checking-{os.getpid()}"
        since = stamp.stat().st_mtime_ns if stamp.exists() else 0
        started.touch()
        for path in folder.glob("*-cache"):
            try:
                if path.stat().st_mtime_ns >= since:
                    decompress_executable(path.read_bytes())
            except Exception:  # Each codec has its own.
                path.unlink(missing_ok=True)
        # The stamp gets the time at which this pass began, so the next one reads any file that was
        # written meanwhile.
        started.replace(stamp)


def _prune(root: Path) -> None:
    """JAX's own limit would lock and list the whole folder for each program that it writes."""
    entries = []
    for path in root.glob("programs-*/*-cache"):
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            status = path.stat()
            entries.append((status.st_atime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
