"""CSV and Parquet files, to and from events.

`column_mapping` maps columns to fields, `tables` reads blocks of cells, `parsing` converts text to
numbers and times, and `rows` combines the three. `events` validates rows; `observations`,
`outcomes` and `log_blocks` convert them. `export` writes outcomes to a file.
"""
