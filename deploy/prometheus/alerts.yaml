# Alerts for `xdeepfm serve`, and for the metrics.prom that retraining writes. Name this file under
# `rule_files` in prometheus.yml. The times suit daily retraining.
groups:
  - name: xdeepfm-serving
    rules:
      # A day's version is made on the next day and replaced on the one after, so three days means
      # that one is a day late. For hourly retraining, use three hours.
      - alert: XdeepfmModelStale
        expr: time() - xdeepfm_serving_model_timestamp_seconds > 3 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a stale model. Run `xdeepfm versions` to see why."
      # A refresh is stale after two periods, and a third allows for the time that it takes.
      - alert: XdeepfmLookupsStale
        expr: time() - xdeepfm_lookup_timestamp_seconds > 3 * xdeepfm_lookup_refresh_seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.lookup }} is stale on {{ $labels.instance }}. Check `xdeepfm refresh`."
      - alert: XdeepfmLoadFailing
        expr: xdeepfm_serving_load_failing == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot load the newest model or lookups. Its log says why."
      # The version is left out of the next three, so that a promotion does not restart their clock.
      - alert: XdeepfmScoreDrift
        expr: max without (version) (xdeepfm_score_drift) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The scores on {{ $labels.instance }} are spread unlike those in training."
      - alert: XdeepfmFeatureDrift
        expr: max without (version) (xdeepfm_feature_drift) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.feature }} is spread unlike in training, on {{ $labels.instance }}."
      - alert: XdeepfmUnknownValues
        expr: >
          max without (version) (
            rate(xdeepfm_feature_unknown_total[10m]) / rate(xdeepfm_feature_values_total[10m])
            - xdeepfm_feature_unknown_rate_in_training
          ) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.feature }} has many more unknown values than in training, on {{ $labels.instance }}."
  - name: xdeepfm-retraining
    rules:
      # This reads a timestamp, since an age in the file would stop with the scheduler.
      - alert: XdeepfmNoNewModel
        expr: time() - xdeepfm_model_created_timestamp_seconds > 2 * 86400
        labels: {severity: warning}
        annotations:
          summary: "No version has been promoted for two days. Run `xdeepfm versions` to see why."
      - alert: XdeepfmRowsLeftOut
        expr: delta(xdeepfm_periods_left_out[1d]) > 0
        labels: {severity: warning}
        annotations:
          summary: "More rows will never be learned. The status page says which."
