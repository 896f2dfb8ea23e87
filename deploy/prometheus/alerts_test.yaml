# Run with `promtool test rules alerts_test.yaml`. The clock starts at 0, so the past is negative.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: A model and its lookups go stale, while a side table with no period never does
    interval: 1m
    input_series:
      - {series: 'xdeepfm_serving_model_timestamp_seconds{instance="old"}', values: -255600x120}
      - {series: 'xdeepfm_serving_model_timestamp_seconds{instance="fresh"}', values: -172800x120}
      - {series: 'xdeepfm_lookup_timestamp_seconds{instance="a", lookup="stopped"}', values: 0x120}
      - {series: 'xdeepfm_lookup_refresh_seconds{instance="a", lookup="stopped"}', values: 1200x120}
      - {series: 'xdeepfm_lookup_timestamp_seconds{instance="a", lookup="kept"}', values: -2400+60x120}
      - {series: 'xdeepfm_lookup_refresh_seconds{instance="a", lookup="kept"}', values: 1200x120}
      - {series: 'xdeepfm_lookup_timestamp_seconds{instance="a", lookup="fixed"}', values: -999999x120}
    alert_rule_test:
      - {eval_time: 70m, alertname: XdeepfmModelStale, exp_alerts: []}
      - {eval_time: 70m, alertname: XdeepfmLookupsStale, exp_alerts: []}
      - eval_time: 80m
        alertname: XdeepfmModelStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: old}
            exp_annotations: {summary: "old serves a stale model. Run `xdeepfm versions` to see why."}
      - eval_time: 80m
        alertname: XdeepfmLookupsStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, lookup: stopped}
            exp_annotations: {summary: "stopped is stale on a. Check `xdeepfm refresh`."}

  - name: Lasting drift fires across a promotion, and a short burst does not
    interval: 1m
    input_series:
      - {series: 'xdeepfm_score_drift{instance="a", version="1"}', values: 0.4x19 stale}
      - {series: 'xdeepfm_score_drift{instance="a", version="2"}', values: _x20 0.4x40}
      - {series: 'xdeepfm_feature_drift{instance="a", version="2", feature="price"}', values: 2x60}
      - {series: 'xdeepfm_feature_drift{instance="a", version="2", feature="age"}', values: 2x20 0.02x40}
      - {series: 'xdeepfm_feature_values_total{instance="a", version="2", feature="item"}', values: 0+100x60}
      - {series: 'xdeepfm_feature_unknown_total{instance="a", version="2", feature="item"}', values: 0+60x60}
      - {series: 'xdeepfm_feature_unknown_rate_in_training{instance="a", version="2", feature="item"}', values: 0.1x60}
      - {series: 'xdeepfm_feature_values_total{instance="a", version="2", feature="user"}', values: 0+100x60}
      - {series: 'xdeepfm_feature_unknown_total{instance="a", version="2", feature="user"}', values: 0+60x60}
      - {series: 'xdeepfm_feature_unknown_rate_in_training{instance="a", version="2", feature="user"}', values: 0.5x60}
    alert_rule_test:
      - {eval_time: 20m, alertname: XdeepfmFeatureDrift, exp_alerts: []}
      - eval_time: 35m
        alertname: XdeepfmScoreDrift
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The scores on a are spread unlike those in training.}
      - eval_time: 35m
        alertname: XdeepfmFeatureDrift
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, feature: price}
            exp_annotations: {summary: "price is spread unlike in training, on a."}
      - eval_time: 35m
        alertname: XdeepfmUnknownValues
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, feature: item}
            exp_annotations: {summary: "item has many more unknown values than in training, on a."}

  - name: A model that does not load, and retraining that has stopped or leaves rows out
    interval: 1m
    input_series:
      - {series: 'xdeepfm_serving_load_failing{instance="a"}', values: 1x30}
      - {series: 'xdeepfm_serving_load_failing{instance="b"}', values: 1x5 0x25}
      - {series: xdeepfm_model_created_timestamp_seconds, values: -172200x30}
      - {series: xdeepfm_periods_left_out, values: 2x9 3x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: XdeepfmNoNewModel, exp_alerts: []}
      - {eval_time: 5m, alertname: XdeepfmRowsLeftOut, exp_alerts: []}
      - eval_time: 15m
        alertname: XdeepfmLoadFailing
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a cannot load the newest model or lookups. Its log says why.}
      - eval_time: 15m
        alertname: XdeepfmNoNewModel
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No version has been promoted for two days. Run `xdeepfm versions` to see why."}
      - eval_time: 15m
        alertname: XdeepfmRowsLeftOut
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: More rows will never be learned. The status page says which.}
