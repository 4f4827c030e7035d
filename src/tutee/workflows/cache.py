"""`tutee cache`: what is stored of teachers' outputs."""

from pathlib import Path
from typing import Any

from tutee.errors import TuteeError
from tutee.options import CacheOptions, ClearOptions
from tutee.teachers.journal import Journal
from tutee.teachers.shards import Shards


def _caches(options: CacheOptions) -> list[Shards]:
    found = Shards.all(options.cache_folder())
    return [Journal(cache.folder) if any(Journal(cache.folder).paths()) else cache for cache in found]


def _entry(cache: Shards) -> dict[str, Any]:
    info = cache.info
    assert isinstance(cache.folder, Path)
    return {
        "id": cache.folder.name[:8],
        "teacher": info.get("name", "?"),
        "precision": info.get("precision", "?"),
        "holds": info.get("holds", "logits"),
        "paid": info.get("paid", True),
        "rows": len(cache),
        "bytes": sum(path.stat().st_size for path in cache.paths()),
    }


def list_cache(**given: Any) -> list[dict[str, Any]]:
    """An entry for each teacher and precision in the cache."""
    return [_entry(cache) for cache in _caches(CacheOptions.parse(given))]


def clear_cache(**given: Any) -> list[dict[str, Any]]:
    """Remove stored outputs and return their entries. Those that may have cost money need `paid=True`."""
    options = ClearOptions.parse(given)
    entries = [(cache, _entry(cache)) for cache in _caches(options)]
    chosen = [(cache, entry) for cache, entry in entries if options.teacher in (None, entry["id"], entry["teacher"])]
    if options.teacher and not chosen:
        raise TuteeError(f"The cache has no teacher {options.teacher}. See `tutee cache list`.")
    chosen = [(cache, entry) for cache, entry in chosen if options.paid or not entry["paid"]]
    for cache, _ in chosen:
        cache.clear()
    return [entry for _, entry in chosen]
