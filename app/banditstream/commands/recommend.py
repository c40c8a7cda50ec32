import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from banditstream.commands.output import show_progress, warn
from banditstream.commands.selection import Selection, selection_options
from banditstream_schemas import UserError

if TYPE_CHECKING:
    import polars as pl

    from banditstream.engine.learner import Learner
    from banditstream.files.tables import Table

_PARQUET_SUFFIXES = ".parquet", ".pq"


@click.command("recommend")
@selection_options(period=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, dir_okay=False),
    help="A .csv or .parquet file to write.  [default: CSV on standard output]",
)
@click.option(
    "--model",
    type=click.Path(path_type=Path, dir_okay=False, exists=True),
    help="A file from Engine.save, in place of the service. Needs no broker.",
)
@click.option("--raw", is_flag=True, help="CSV for a program: put no apostrophe before names.")
def command(selection: Selection, output: Path | None, model: Path | None, raw: bool) -> None:
    """Write the best known actions to a table.

    It has a row for each row of FILE, which has the fields of a request: the bandit's levels and
    features, and any cost, value, reference and limits. Without FILE, it has a row for each known
    context, and --set gives the other fields. No decision is recorded.

    \b
    Examples:
      banditstream recommend catalogue.csv --column cost=unit_cost -o prices.csv
      banditstream recommend --set cost=4 -o prices.parquet
    """
    from banditstream.engine.engine_file import write_atomically
    from banditstream.files.results import encode_csv, encode_parquet

    if output:
        _check_output(output, selection)
    table = _build_table(selection, model)
    is_parquet = output and output.suffix.lower() in _PARQUET_SUFFIXES
    content = encode_parquet(table) if is_parquet else encode_csv(table, for_spreadsheet=not raw)
    if output is None:
        click.echo(content, nl=False)
    else:
        try:
            write_atomically(output, content)
        except OSError as error:
            raise UserError(f"cannot write {output}: {error.strerror}") from None
        click.echo(f"Wrote {table.height:,} recommendations of `{selection.name}` to {output}.")
    if count := table["is_extrapolated"].sum():
        warn(f"Actions outside those tried (`is_extrapolated`): {count:,} of {table.height:,}.")


def _check_output(output: Path, selection: Selection) -> None:
    if output.suffix.lower() not in (".csv", *_PARQUET_SUFFIXES):
        raise UserError(f"--output must end in .csv or .parquet, not `{output.name}`")
    if output.resolve() in map(Path.resolve, selection.paths):
        raise UserError(f"--output would replace the input {output}; choose another name")


def _build_table(selection: Selection, model: Path | None) -> pl.DataFrame:
    from banditstream.embedded.recommendation_table import build_table, tabulate_contexts
    from banditstream.embedded.recommendations import list_fields
    from banditstream.files.column_mapping import MissingFieldsError
    from banditstream.files.rows import Rows

    learner = _load_learner(selection, model)
    fields = list_fields(learner.state.bandit)
    tables: Sequence[Path | Table] = selection.paths
    if not tables:
        tables = [contexts := tabulate_contexts(learner)]
        try:
            selection.mapping.locate_columns(contexts.header, fields)
        except MissingFieldsError as error:
            options = " ".join(f"--set {name}=VALUE" for name in error.names)
            raise UserError(f"pass {options}, or a FILE with a row for each request") from None
    sources = [Rows(table, selection.mapping, fields) for table in tables]
    with show_progress("Recommending") as advance:
        return build_table(learner, sources, selection.bad_rows, advance, time.time())


def _load_learner(selection: Selection, model: Path | None) -> Learner:
    from banditstream.embedded import Engine

    if model:
        engine = Engine.load(model)
        engine.config.bandit(selection.name)
    else:
        with show_progress("Copying the model"):
            engine = Engine.from_service(selection.with_bandit(selection.bandit).config)
        # After an import, the workers may still be learning the prior.
        with show_progress("Fitting the prior"):
            engine.learners[selection.name].finish_maintenance(time.time())
    learner = engine.learners[selection.name]
    if selection.paths and not learner.state.model.has_samples:
        warn(f"`{selection.name}` has learned nothing yet, so these actions follow its prior.")
    return learner
