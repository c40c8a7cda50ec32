import time
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from banditstream.commands.options import json_option, print_json
from banditstream.commands.output import show_progress, warn
from banditstream.commands.selection import Selection, selection_options
from banditstream_schemas import UserError

if TYPE_CHECKING:
    from banditstream.files.observations import History, ImportSummary
    from banditstream.kafka.topics import TopicAdmin

_IDLE_TIMEOUT_SECONDS = 30


@click.command("import")
@selection_options(period=False)
@click.option("--dry-run", is_flag=True, help="Check and report; send nothing. Needs no broker.")
@click.option("--wait/--no-wait", default=True, help="Wait until workers have learned the rows.")
@json_option
def command(selection: Selection, dry_run: bool, wait: bool, as_json: bool) -> None:
    """Teach a bandit its history, from CSV or Parquet files.

    Rows need `time`, `action`, `reward` and the bandit's levels and features. Every row is checked
    before any is sent. Running it again counts no row twice.

    \b
    Examples:
      banditstream import sales.parquet --column action=price --column reward=sold
      banditstream import cheese.csv --column market,chain=RETAILER \\
        --column action=PRICE --column reward=VOLUME --set time=2026-11-01
    """
    from banditstream.files.observations import History
    from banditstream.files.rejections import (
        RejectedRows,
        count_rejected_rows,
        get_rejected_offsets,
    )
    from banditstream.kafka.topics import require_topics

    if not selection.paths:
        raise UserError("name a CSV or Parquet file to import")
    admin = None if dry_run else require_topics(selection.config.kafka)
    history = History(selection.config, selection.name, selection.bad_rows, time.time())
    with closing(history):
        with show_progress("Checking rows") as advance:
            history.read_files(selection.paths, selection.mapping, advance)
        is_consumed, rejected = False, RejectedRows()
        if admin:
            start_offsets = get_rejected_offsets(admin)
            _send_records(history, admin)
            is_consumed = wait and _wait_for_workers(admin) and _has_model(admin, selection.name)
            if is_consumed:
                rejected = count_rejected_rows(admin, start_offsets, history.get_digests())
    is_learned = is_consumed and not rejected.row_count
    if as_json:
        counts = {"bad_rows": selection.bad_rows.count, "rejected_rows": rejected.row_count}
        status = {"sent": not dry_run, "learned": is_learned}
        print_json({"bandit": selection.name, **asdict(history.summary), **counts, **status})
    else:
        verb = "Checked" if dry_run else "Imported" if is_learned else "Sent"
        _print_summary(history.summary, selection, verb)
    if rejected.row_count:
        raise UserError(
            f"the workers rejected {rejected.row_count:,} of the {history.summary.rows:,} rows "
            f"(the first: {rejected.first_reason}). If the configuration has changed since they "
            "started, restart them. Then import again: no row counts twice"
        )


def _send_records(history: History, admin: TopicAdmin) -> None:
    from banditstream.kafka.producer import RecordProducer
    from banditstream_schemas.observations import COLUMNS_KEY

    producer = RecordProducer(admin.kafka)
    partition_count = producer.refresh_partition_count()
    with show_progress("Sending rows", history.summary.rows) as advance:
        for records in history.iterate_records(partition_count):
            # The previous block was in flight while this one was being encoded.
            producer.flush()
            for record in records:
                producer.send(("rewards", record.partition), COLUMNS_KEY, record.value)
                advance(record.row_count)
        producer.flush()


def _wait_for_workers(admin: TopicAdmin) -> bool:
    """Wait while the committed offsets advance. True if workers consumed every row."""
    from banditstream.kafka.topics import wait_until_read

    partitions = [("rewards", n) for n in range(admin.get_partition_counts(["rewards"])["rewards"])]
    with show_progress("Waiting for workers"):
        offsets = None
        while admin.has_workers() and offsets != (
            offsets := admin.get_committed_offsets(partitions)
        ):
            if wait_until_read(admin.kafka, "rewards", _IDLE_TIMEOUT_SECONDS):
                return True
    state = "Workers have stopped reading" if offsets else "No worker is running"
    warn(f"{state}. The rows wait in Kafka until `banditstream run` learns them.")
    return False


def _has_model(admin: TopicAdmin, name: str) -> bool:
    """False, with a warning, while workers defer the bandit's observations."""
    from banditstream.kafka.global_store import open_global_store

    with open_global_store(admin) as global_store:
        migration = global_store.require_partition_map().bandit_migration
    if migration and migration.bandit == name:
        warn(f"`{migration.command}` is unfinished. Workers store the rows until it has finished.")
        return False
    return True


def _print_summary(summary: ImportSummary, selection: Selection, verb: str) -> None:
    from banditstream.report import Section, format_number, format_time

    bandit, rows = selection.bandit, summary.rows
    skipped = f", and skipped {selection.bad_rows.count:,} bad" if selection.bad_rows.count else ""
    low, high = summary.actions
    actions = f"Actions run from {low:g} to {high:g}. " if bandit.action else ""
    lines = [
        f"{verb} {rows:,} rows for `{selection.name}`{skipped}, "
        f"from {format_time(summary.first_time)} to {format_time(summary.last_time)}.",
        f"{actions}The mean reward is {format_number(summary.mean_reward)}.",
        f'After decay (half_life = "{bandit.half_life}") they are worth '
        f"{summary.evidence:,.1f} rows ({summary.evidence / rows:.0%}).",
    ]
    if names := summary.names:
        lines.insert(1, f"Names: {', '.join(f'{n:,} of {level}' for level, n in names.items())}.")
    if (action_range := bandit.action) and summary.outside:
        lines.append(
            f"Actions outside the range, {action_range.min:g} to {action_range.max:g}"
            f"{' times the reference' * action_range.relative}, teach little or nothing: "
            f"{summary.outside:,} of the {rows:,} rows."
        )
    if summary.evidence < rows / 10:
        lines.append("Little is left. If this history still holds, lengthen `half_life`.")
    Section("", lines).print()
