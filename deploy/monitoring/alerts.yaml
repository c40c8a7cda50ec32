# Prometheus rules. Each service is one `job`. docs/monitoring.md says what to do about each alert.
groups:
  - name: banditstream
    rules:
      - alert: BanditstreamDown
        # A service that was scraped in the last day, and serves nothing now.
        expr: |
          count by (job) (last_over_time(banditstream_partitions[1d]))
            unless sum by (job) (banditstream_partitions) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker of {{ $labels.job }} is serving, so callers get their fallbacks.

      - alert: BanditstreamWorkerStuck
        # A worker whose processing loop runs updates this gauge every second.
        expr: changes(banditstream_pool_staleness_seconds[3m]) == 0 and banditstream_partitions > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} holds partitions and makes no progress."

      - alert: BanditstreamPartitionSilent
        expr: max by (job) (banditstream_pool_staleness_seconds) > 60
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A partition of {{ $labels.job }} has had no worker for {{ $value | humanizeDuration }}.

      - alert: BanditstreamRewardsStopped
        expr: sum by (job, bandit) (banditstream_dead_reward_feeds) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Rewards for {{ $labels.bandit }} have stopped in {{ $value }} subtrees, or never began.

      - alert: BanditstreamOnlySales
        expr: sum by (job, bandit) (banditstream_reward_feed_alarms{cause="only_sales"}) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.bandit }} gets no reward of 0, so every action looks perfect."

      - alert: BanditstreamInputLost
        # A counter appears with its first count, which `increase` alone would miss.
        expr: |
          increase(banditstream_rejections_total{reason="expired"}[1h]) > 0
            or (banditstream_rejections_total{reason="expired"}
              unless last_over_time(banditstream_rejections_total{reason="expired"}[1h] offset 1h))
        labels: { severity: critical }
        annotations:
          summary: Kafka deleted input of {{ $labels.job }} before it was read.

      - alert: BanditstreamProblem
        expr: sum by (job, cause) (banditstream_problems) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A worker of {{ $labels.job }} has a problem of the kind {{ $labels.cause }}.

      - alert: BanditstreamRewardShortfall
        expr: sum by (job, bandit) (banditstream_reward_feed_alarms{cause="shortfall"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.bandit }} had far fewer rewards than usual in the last day."

      - alert: BanditstreamSlowAnswers
        expr: histogram_quantile(0.99, sum by (job, le) (rate(banditstream_answer_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The slowest answers of {{ $labels.job }} take {{ $value | humanizeDuration }}.

      - alert: BanditstreamFallingBehind
        expr: sum by (job) (banditstream_lag) > 10000 and sum by (job) (deriv(banditstream_lag[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} is {{ $value | humanize }} records behind, and the lag is growing."

      - alert: BanditstreamWindowsNotClosing
        expr: max by (job) (banditstream_closing_delay_seconds) > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Reward windows of {{ $labels.job }} stay open, so learning is delayed.

      - alert: BanditstreamManyRejections
        expr: |
          sum by (job, reason) (rate(banditstream_rejections_total[5m]))
            > on (job) group_left () 0.01 * sum by (job) (rate(banditstream_events_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of the events of {{ $labels.job }} are rejected as `{{ $labels.reason }}`.

      - alert: BanditstreamWorkersContending
        expr: sum by (job) (increase(banditstream_overtaken_total[15m])) > 3
        labels: { severity: warning }
        annotations:
          summary: Workers of {{ $labels.job }} keep losing partitions in the middle of a step.

      - alert: BanditstreamStrayRecords
        # As in BanditstreamInputLost.
        expr: |
          sum by (job, topic) (
            increase(banditstream_stray_records_total[1h]) > 0
              or (banditstream_stray_records_total
                unless last_over_time(banditstream_stray_records_total[1h] offset 1h)))
        labels: { severity: warning }
        annotations:
          summary: Another program has written to the topic `{{ $labels.topic }}` of {{ $labels.job }}.

  - name: banditstream-gateway
    rules:
      - alert: BanditstreamGatewayDown
        expr: |
          count by (job) (last_over_time(banditstream_gateway_pending_events[1d]))
            unless count by (job) (banditstream_gateway_pending_events)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No gateway of {{ $labels.job }} responds.

      - alert: BanditstreamGatewayFallbacks
        expr: |
          sum by (job, bandit) (rate(banditstream_gateway_decisions_total{source="fallback"}[5m]))
            / sum by (job, bandit) (rate(banditstream_gateway_decisions_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the decisions of {{ $labels.bandit }} are fallbacks."

      - alert: BanditstreamGatewayErrors
        expr: |
          sum by (job, path, status) (rate(banditstream_gateway_response_seconds_count{status=~"[45].."}[5m]))
            / ignoring (status) group_left () sum by (job, path) (rate(banditstream_gateway_response_seconds_count[5m]))
            > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the responses to {{ $labels.path }} are {{ $labels.status }}."
