# promtool test rules deploy/monitoring/alerts.test.yaml
rule_files: [alerts.yaml]

tests:
  - name: a healthy service, in which one worker has no partitions, and one gateway has left
    interval: 1m
    input_series:
      - { series: 'banditstream_partitions{job="s", instance="a"}', values: 8x30 }
      - { series: 'banditstream_pool_staleness_seconds{job="s", instance="a"}', values: 1+0.01x30 }
      - { series: 'banditstream_closing_delay_seconds{job="s", instance="a"}', values: 2x30 }
      - { series: 'banditstream_problems{job="s", instance="a", cause="model"}', values: 0x30 }
      - { series: 'banditstream_lag{job="s", instance="a"}', values: 90000-1000x30 }
      - { series: 'banditstream_events_total{job="s", instance="a"}', values: 0+1000x30 }
      - { series: 'banditstream_rejections_total{job="s", instance="a", reason="late"}', values: 0+1x30 }
      - { series: 'banditstream_partitions{job="s", instance="b"}', values: 0x30 }
      - { series: 'banditstream_pool_staleness_seconds{job="s", instance="b"}', values: NaN+0x30 }
      - { series: 'banditstream_closing_delay_seconds{job="s", instance="b"}', values: NaN+0x30 }
      - { series: 'banditstream_dead_reward_feeds{job="s", instance="a", bandit="x"}', values: 0x30 }
      - { series: 'banditstream_reward_feed_alarms{job="s", instance="a", bandit="x", cause="shortfall"}', values: 0x30 }
      - { series: 'banditstream_reward_feed_alarms{job="s", instance="a", bandit="x", cause="only_sales"}', values: 0x30 }
      - { series: 'banditstream_gateway_pending_events{job="g", instance="b"}', values: 3x5 }
      - { series: 'banditstream_gateway_pending_events{job="g", instance="a"}', values: 3x30 }
      - { series: 'banditstream_gateway_decisions_total{job="g", instance="a", bandit="x", source="policy"}', values: 0+1000x30 }
      - { series: 'banditstream_gateway_decisions_total{job="g", instance="a", bandit="x", source="fallback"}', values: 0+5x30 }
      - { series: 'banditstream_gateway_response_seconds_count{job="g", instance="a", path="/v1/rewards", status="200"}', values: 0+1000x30 }
      - { series: 'banditstream_gateway_response_seconds_count{job="g", instance="a", path="/v1/rewards", status="422"}', values: 0+5x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 25m, exp_samples: [] }

  - name: everything wrong at once
    interval: 1m
    input_series:
      - { series: 'banditstream_partitions{job="gone", instance="a"}', values: 8x5 }
      - { series: 'banditstream_partitions{job="s", instance="a"}', values: 4x30 }
      - { series: 'banditstream_pool_staleness_seconds{job="s", instance="a"}', values: 90x30 }
      - { series: 'banditstream_closing_delay_seconds{job="s", instance="a"}', values: 900x30 }
      - { series: 'banditstream_pool_staleness_seconds{job="s", instance="b"}', values: NaN+0x30 }
      - { series: 'banditstream_closing_delay_seconds{job="s", instance="b"}', values: NaN+0x30 }
      - { series: 'banditstream_problems{job="s", instance="a", cause="model"}', values: 1x30 }
      - { series: 'banditstream_dead_reward_feeds{job="s", instance="a", bandit="x"}', values: 1x30 }
      - { series: 'banditstream_lag{job="s", instance="a"}', values: 0+9000x30 }
      - { series: 'banditstream_overtaken_total{job="s", instance="a"}', values: 0+1x30 }
      - { series: 'banditstream_events_total{job="s", instance="a"}', values: 0+1000x30 }
      - { series: 'banditstream_rejections_total{job="s", instance="a", reason="late"}', values: 0+50x30 }
      - { series: 'banditstream_rejections_total{job="s", instance="a", reason="expired"}', values: _x10 1x20 }
      - { series: 'banditstream_answer_seconds_bucket{job="s", instance="a", le="1"}', values: 0+9x30 }
      - { series: 'banditstream_answer_seconds_bucket{job="s", instance="a", le="+Inf"}', values: 0+9x30 }
      - { series: 'banditstream_reward_feed_alarms{job="s", instance="a", bandit="x", cause="shortfall"}', values: 2x30 }
      - { series: 'banditstream_reward_feed_alarms{job="s", instance="a", bandit="x", cause="only_sales"}', values: 1x30 }
      - { series: 'banditstream_reward_feed_alarms{job="s", instance="a", bandit="y", cause="stopped"}', values: 1x30 }
      - { series: 'banditstream_stray_records_total{job="s", instance="a", topic="pool"}', values: _x10 1x20 }
      - { series: 'banditstream_gateway_pending_events{job="gone", instance="a"}', values: 3x5 }
      - { series: 'banditstream_gateway_pending_events{job="g", instance="a"}', values: 3x30 }
      - { series: 'banditstream_gateway_decisions_total{job="g", instance="a", bandit="x", source="policy"}', values: 0+1000x30 }
      - { series: 'banditstream_gateway_decisions_total{job="g", instance="a", bandit="x", source="fallback"}', values: 0+20x30 }
      - { series: 'banditstream_gateway_response_seconds_count{job="g", instance="a", path="/v1/rewards", status="200"}', values: 0+1000x30 }
      - { series: 'banditstream_gateway_response_seconds_count{job="g", instance="a", path="/v1/rewards", status="422"}', values: 0+20x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="BanditstreamDown"}', value: 1 }
          - { labels: '{alertname="BanditstreamWorkerStuck"}', value: 1 }
          - { labels: '{alertname="BanditstreamPartitionSilent"}', value: 1 }
          - { labels: '{alertname="BanditstreamRewardsStopped"}', value: 1 }
          - { labels: '{alertname="BanditstreamInputLost"}', value: 1 }
          - { labels: '{alertname="BanditstreamProblem"}', value: 1 }
          - { labels: '{alertname="BanditstreamSlowAnswers"}', value: 1 }
          - { labels: '{alertname="BanditstreamFallingBehind"}', value: 1 }
          - { labels: '{alertname="BanditstreamWindowsNotClosing"}', value: 1 }
          - { labels: '{alertname="BanditstreamManyRejections"}', value: 1 }
          - { labels: '{alertname="BanditstreamWorkersContending"}', value: 1 }
          - { labels: '{alertname="BanditstreamOnlySales"}', value: 1 }
          - { labels: '{alertname="BanditstreamRewardShortfall"}', value: 1 }
          - { labels: '{alertname="BanditstreamStrayRecords"}', value: 1 }
          - { labels: '{alertname="BanditstreamGatewayDown"}', value: 1 }
          - { labels: '{alertname="BanditstreamGatewayFallbacks"}', value: 1 }
          - { labels: '{alertname="BanditstreamGatewayErrors"}', value: 1 }
