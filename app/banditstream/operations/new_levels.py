"""Fits contexts from before a change of `levels` or `crossed` to the new hierarchies."""

from collections.abc import Mapping

from msgspec.structs import replace

from banditstream.kafka.migration_records import BanditMigration
from banditstream.state.pages import Page
from banditstream.state.pending import PendingStore
from banditstream_schemas import Bandit, Outcome

_VERSION_SUFFIX = "+set"


def find_missing_top_level(bandit: Bandit, context: Mapping[str, str]) -> str | None:
    """The top level without which `context` would fall to the root of its hierarchy."""
    for top_level, *finer_levels in filter(None, (bandit.levels, *bandit.crossed)):
        if top_level not in context and not context.keys().isdisjoint(finer_levels):
            return top_level
    if context and bandit.all_levels and context.keys().isdisjoint(bandit.all_levels):
        return bandit.all_levels[0]
    return None


def set_outcome_levels(outcome: Outcome, migration: BanditMigration) -> None:
    if outcome.config_version != migration.config_version:
        outcome.context = {**migration.new_levels, **outcome.context}


def set_page_levels(pending: PendingStore, page: Page, names: Mapping[str, str]) -> Page:
    """Add `names`, by level, to the stored `page`. Returns the page that replaces it."""
    if not any(names.keys() - request.context for request in page.requests):
        return page
    requests = [replace(r, context={**names, **r.context}) for r in page.requests]
    # A worker does not validate the requests of a page that has its own version.
    changed_version = page.columns.config_version + _VERSION_SUFFIX
    columns = replace(page.columns, requests=b"", config_version=changed_version)
    pending.delete(page)
    pending.append(converted := Page(page.partition, columns, page.join_states, requests))
    return converted
