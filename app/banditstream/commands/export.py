from pathlib import Path

import click

from banditstream.commands.options import json_option, print_json
from banditstream.commands.output import warn
from banditstream.commands.selection import Selection, selection_options
from banditstream_schemas import UserError


@click.command("export")
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@selection_options(files=False)
@json_option
def command(selection: Selection, file: Path, as_json: bool) -> None:
    """Write a bandit's outcomes to a Parquet file.

    `backtest`, `tune` and `lift` read the file as they would the topic.

    \b
    Example:
      banditstream export november.parquet --from 2026-11-01 --to 2026-12-01
    """
    from banditstream.files.export import write_log

    if file.suffix.lower() not in (".parquet", ".pq"):
        raise UserError(f"the export is in Parquet, so call it {file.stem}.parquet")
    rows = write_log(file, selection.bandit, selection.read_outcomes())
    for note in selection.notes:
        warn(note)
    if as_json:
        print_json(
            {"bandit": selection.name, "file": str(file), "rows": rows, "notes": selection.notes}
        )
    else:
        click.echo(f"Wrote {rows:,} outcomes of `{selection.name}` to {file}.")
