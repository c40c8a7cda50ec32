// The traffic of the whole service, and of each partition.

import { buildSparkline } from "./charts.js";
import { buildTable, buildTile, setContent } from "./elements.js";
import { formatDuration, formatInteger, formatNumber } from "./format.js";

const HISTORY_LENGTH = 60;
const partitionHistory = [];

export function showTraffic({ partitions, closing_delay, hot_keys }) {
  partitionHistory.splice(0, partitionHistory.push(partitions) - HISTORY_LENGTH);
  const buildTrend = (field) => {
    const totals = partitionHistory.map((rows) => rows.reduce((sum, row) => sum + row[field], 0));
    return [formatInteger(totals.at(-1)), buildSparkline(totals)];
  };
  setContent(
    "traffic",
    buildTile("Requests a second", buildTrend("requests_per_second")),
    buildTile("Lag, in records", buildTrend("lag")),
    buildTile("Pending decisions", buildTrend("pending")),
    buildTile("Windows close after", closing_delay === null ? "–" : formatDuration(closing_delay)),
  );
  setContent(
    "partitions",
    buildTable(
      ["Partition", "Worker", "Requests/s", "Lag", "Pending"],
      partitions.map((row) => [
        String(row.partition),
        row.worker ?? "none",
        ...[row.requests_per_second, row.lag, row.pending].map(formatInteger),
      ]),
    ),
  );
  const keyRows = Object.entries(hot_keys).map(([key, rate]) => [key, formatNumber(rate)]);
  setContent("keys", keyRows.length && buildTable(["Hot key", "Requests/s"], keyRows));
}
