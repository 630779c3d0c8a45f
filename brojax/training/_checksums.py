"""The size and CRC-32 of each file of a checkpoint. The hosts share the reading."""

import json
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from brojax.checkpoint._atomic import flush
from brojax.checkpoint._folder import read_json
from brojax.sharding._hosts import all_same, is_first, stacked, together

CHECKSUMS = "checksums.json"


def write_checksums(folder: Path) -> None:
    with together():
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        names = [file.relative_to(folder).as_posix() for file in files]
    if not all_same(str(names).encode()):
        raise OSError("the hosts do not see the same files")
    entries = zip(names, files, _checksums(files), strict=True)
    with together():
        if is_first():
            listing = {name: [file.stat().st_size, crc] for name, file, crc in entries}
            (folder / CHECKSUMS).write_text(json.dumps(listing))
            flush(folder / CHECKSUMS)
            flush(folder)


def verify_checksums(folder: Path) -> None:
    """Raise `ValueError` unless each file is as it was written."""
    with together():
        try:
            listing = {
                name: (int(size), int(crc))
                for name, (size, crc) in read_json(folder / CHECKSUMS).items()
            }
        except (FileNotFoundError, TypeError, ValueError):
            raise ValueError(f"{CHECKSUMS} is missing or cannot be read") from None
        for name, (size, _) in listing.items():
            if not (folder / name).is_file():
                raise ValueError(f"{name} is missing")
            if (found := (folder / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found:,} bytes, and was written with {size:,}")
    for name, crc in zip(listing, _checksums([folder / name for name in listing]), strict=True):
        if crc != listing[name][1]:
            raise ValueError(f"{name} does not match its checksum")


def _checksums(files: Sequence[Path]) -> list[int]:
    own, crcs = slice(jax.process_index(), None, jax.process_count()), np.zeros(len(files), "u4")
    with together(), ThreadPoolExecutor(8) as pool:
        crcs[own] = list(pool.map(_crc, files[own]))
    return stacked(crcs).sum(0).tolist()


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc
