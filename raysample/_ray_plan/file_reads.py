"""The files that a read takes, and Ray's own reader for a part of them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from raysample._ray_plan import versions
from raysample._ray_plan.logical import ops


class Files(NamedTuple):
    """What a read has listed, in its order."""

    filesystem: Any
    paths: list[str]


class Chunk(NamedTuple):
    """A whole file, or one row group of it."""

    path: str
    size: int
    group: int | None


def shuffles_files(operator: Any) -> bool:
    if isinstance(operator, ops.ReadFiles):
        return operator.input_dependencies[0].shuffle_config_factory() is not None
    return getattr(operator.datasource, "_shuffle", None) is not None


def lists_plain_files(operator: Any) -> bool:
    """The listing of a table format such as Delta says more of each file than its path, and Ray alone can use that."""
    return operator.datasource_name in ("ParquetV2", "TextV2")


def files_of(operator: Any) -> Files:
    if isinstance(operator, ops.ReadFiles):
        filesystem, paths = operator.input_dependencies[0].filesystem, [path for path, _ in listed(operator)]
    else:
        filesystem, paths = operator.datasource._filesystem, operator.datasource._paths()
    return Files(filesystem.unwrap() if hasattr(filesystem, "unwrap") else filesystem, paths)


def listed(operator: Any) -> list[tuple[str, int]]:
    (listing,) = operator.input_dependencies
    pruners = versions.pruners(operator)
    infos = listing.file_indexer.list_file_infos(
        pa.array(listing.paths, pa.string()), filesystem=listing.filesystem, pruners=pruners, preserve_order=True
    )
    return [(info.path, info.size) for info in infos]


def scanned(scanner: Any, convert: Any, chunks: list[Chunk]) -> Iterator[Any]:
    """One at a time, as otherwise the reader's threads would take turns."""
    reader = versions.reader_of(scanner)
    for chunk in chunks:
        for table in reader.read(versions.manifest(scanner, *chunk)):
            yield convert(table) if convert else table
