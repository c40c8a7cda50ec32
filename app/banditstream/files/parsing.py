"""Locale-aware parsing of numbers and times. Unparseable text becomes null."""

import re

import polars as pl

from banditstream_schemas.coercion import BOOLEAN_WORDS

_OTHER_MARK = {".": ",", ",": "."}

# Smaller numbers are more likely to be weeks, years or a spreadsheet's days than Unix seconds.
_MIN_TIMESTAMP = 1e8
_DATETIME_PATTERN = (
    r"(?i)^(?<date>.+?)(?:(?:T|,? +)(?<clock>\d\d?:\d\d)(?<seconds>:\d\d(?:[.,]\d+)?)?"
    r" ?(?<half>[AP]M)? ?(?<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?$"
)
_UNAMBIGUOUS_DATE_FORMATS = {
    r"^\d{4} \d\d? \d\d?$": "%Y %m %d",
    r"^\d{8}$": "%Y%m%d",
    r"^\d\d? \pL+ \d{4}$": "%d %B %Y",
    r"^\d\d? \pL+ \d\d$": "%d %B %y",
    r"^\pL+ \d\d? \d{4}$": "%B %d %Y",
}
_DAY_AND_MONTH = r"^(?<first>\d\d?)(?<mark>[./-])(?<second>\d\d?)[./-]\d\d"


def parse_numbers(texts: pl.Series, decimal: str) -> pl.Series:
    """Thousands separators must group three digits: `1,5` is never 15."""
    values = _normalize_decimal_mark(texts, decimal).cast(pl.Float64, strict=False)
    if values.null_count() == texts.null_count():
        return values
    texts = texts.str.normalize("NFKC").str.replace("\u2212", "-", literal=True)
    separator = f"[{_OTHER_MARK[decimal]} '\u2019]"
    grouped = texts.str.contains(rf"^[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+(\{decimal}\d*)?$")
    texts = texts.str.replace_all(separator, "").zip_with(grouped, texts)
    booleans = texts.str.to_lowercase().replace_strict(BOOLEAN_WORDS, default=None).cast(pl.Float64)
    return (
        _normalize_decimal_mark(texts, decimal).cast(pl.Float64, strict=False).fill_null(booleans)
    )


def _normalize_decimal_mark(texts: pl.Series, decimal: str) -> pl.Series:
    return texts if decimal == "." else texts.str.replace_many(_OTHER_MARK)


def detect_currency(texts: pl.Series) -> str | None:
    """The first currency sign that appears."""
    signed = texts.filter(texts.str.contains(r"\p{Sc}"))
    return str(signed[:1].str.extract(r"\p{Sc}", 0).item()) if len(signed) else None


def strip_currency(texts: pl.Series, sign: str) -> pl.Series:
    """`-$9.50` and `9,50 €` as plain numbers."""
    sign = re.escape(sign)
    return texts.str.replace(rf"^([+-]?){sign}\s*([+-]?[\d.].*)|(.*\d)\s*{sign}$", "$1$2$3")


def detect_decimal_mark(texts: pl.Series) -> str | None:
    """The mark of the first number that can be read in one way only."""
    marked = texts.filter(texts.str.contains(r"^[+-]?[\d.,\s']*[.,]\d+([eE][+-]?\d+)?$"))
    unambiguous = marked.filter(~could_be_thousands(marked))
    if unambiguous.is_empty():
        return None
    marks = re.findall("[.,]", unambiguous[0])
    return str(marks[-1] if marks.count(marks[-1]) == 1 else _OTHER_MARK[marks[-1]])


def could_be_thousands(texts: pl.Series) -> pl.Series:
    return texts.str.contains(r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$")


def detect_day_first(texts: pl.Series) -> bool | None:
    """Whether dates such as 01/02/2026 start with the day, if any of them shows it."""
    parts = texts.str.extract_groups(_DAY_AND_MONTH).struct.unnest()
    first, second = pl.col("first").cast(pl.Int8), pl.col("second").cast(pl.Int8)
    is_day_first = (
        pl.when(second > 12).then(False).when((first > 12) | (pl.col("mark") == ".")).then(True)
    )
    result: bool | None = parts.select(is_day_first.drop_nulls().first()).item()
    return result


def could_be_month_first(texts: pl.Series) -> pl.Series:
    return texts.str.contains(_DAY_AND_MONTH)


def parse_times(texts: pl.Series, zone: str, day_first: bool = True) -> pl.Series:
    """Unix seconds. `zone` is for times that name none."""
    seconds = texts.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if not texts.str.contains(r"^\d{8}$|[^\d.,]").any():
        return null_small_timestamps(seconds)
    distinct = texts.drop_nulls().unique()
    distinct_seconds = _parse_datetimes(distinct, zone, day_first)
    parsed = texts.replace_strict(distinct, distinct_seconds, default=None, return_dtype=pl.Float64)
    return parsed.fill_null(null_small_timestamps(seconds))


def null_small_timestamps(seconds: pl.Series) -> pl.Series:
    return seconds.set(seconds < _MIN_TIMESTAMP, None)


def parse_formatted_times(texts: pl.Series, zone: str, time_format: str) -> pl.Series:
    if time_format == "%s":
        return texts.cast(pl.Float64, strict=False)
    return convert_to_seconds(
        texts.str.to_datetime(time_format, time_unit="us", strict=False), zone
    )


def convert_to_seconds(datetimes: pl.Series, zone: str) -> pl.Series:
    """Dates and datetimes as Unix seconds."""
    if getattr(datetimes.dtype, "time_zone", None) is None:
        datetimes = datetimes.cast(pl.Datetime("us")).dt.replace_time_zone(
            zone, ambiguous="earliest", non_existent="null"
        )
    # NumPy divides exactly, so that one moment is one number however it was written.
    return pl.Series(datetimes.dt.epoch("us").to_numpy() / 1e6, nan_to_null=True)


def _parse_datetimes(texts: pl.Series, zone: str, day_first: bool) -> pl.Series:
    # Most long files are in ISO 8601, which Polars parses directly.
    if texts.str.contains(r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?$").all():
        return parse_formatted_times(texts.str.replace("T", " "), zone, "%Y-%m-%d %H:%M:%S%.f")
    order = "%d %m" if day_first else "%m %d"
    formats = _UNAMBIGUOUS_DATE_FORMATS | {
        r"^\d\d? \d\d? \d{4}$": f"{order} %Y",
        r"^\d\d? \d\d? \d\d$": f"{order} %y",
    }
    words = pl.col("date").str.replace_all(r"[ .,/-]+", " ")
    date = pl.coalesce(
        pl.when(words.str.contains(pattern)).then(words).str.to_date(date_format, strict=False)
        for pattern, date_format in formats.items()
    )
    clock = pl.col("clock").fill_null("0:00") + pl.col("seconds").fill_null(":00")
    clock = clock.str.replace(",", ".", literal=True)
    time = (
        pl.when(pl.col("half").is_null())
        .then(clock.str.to_time("%H:%M:%S%.f", strict=False))
        .otherwise((clock + pl.col("half")).str.to_time("%I:%M:%S%.f%p", strict=False))
    )
    offset = pl.col("zone").str.replace_all(r"[^\d+-]", "").str.pad_end(5, "0").cast(pl.Int32)
    minutes = offset.sign() * (offset.abs() // 100 * 60 + offset.abs() % 100)
    parts = texts.str.extract_groups(_DATETIME_PATTERN).struct.unnest()
    local, utc = parts.select(
        local=pl.when(pl.col("zone").is_null()).then(date.dt.combine(time)),
        utc=date.dt.combine(time) - pl.duration(minutes=minutes),
    )
    return convert_to_seconds(local, zone).fill_null(convert_to_seconds(utc, "UTC"))


def parse_timestamp(text: str, zone: str = "UTC") -> float | None:
    """One time from the command line, where nothing shows the order of day and month."""
    texts = pl.Series([text.strip()])
    day_first = detect_day_first(texts)
    if day_first is None and could_be_month_first(texts).any():
        return None
    seconds: float | None = parse_times(texts, zone, bool(day_first)).item()
    return seconds
