# EB-NeRD with ten aggregates and no listwise loss. It is quicker than `ebnerd`, and needs nothing of
# the other candidates but their number.
output: runs/ebnerd_light
data:
  format: parquet
  sql: |
    SELECT impression_id, impression_time, user_id, device_type, is_subscriber, article,
           size(article_ids_inview) AS slate_size,
           array_contains(article_ids_clicked, article) AS clicked
    FROM log LATERAL VIEW explode(article_ids_inview) AS article
  label: clicked
  group: impression_id
  ids: [impression_id, article]
  time: impression_time
  split: {by: time}
  refresh: 10m
  aggregates:
    article_age: {kind: age, by: article}
    views_10m: {kind: count, by: article, window: 10m}
    views_1h: {kind: count, by: article, window: 1h}
    views_24h: {kind: count, by: article, window: 24h}
    ctr_20m: {kind: rate, by: article, window: 20m}
    ctr_1h: {kind: rate, by: article, window: 1h}
    ctr_6h: {kind: rate, by: article, window: 6h}
    ctr_24h: {kind: rate, by: article, window: 24h}
    shown_to_user: {kind: count, by: [user_id, article], window: 24h}
    clicked_by_user: {kind: count, by: [user_id, article], where: clicked, window: 24h}
features:
  article_age: {kind: numeric}
  views_10m: {kind: numeric}
  views_1h: {kind: numeric}
  views_24h: {kind: numeric}
  ctr_20m: {kind: numeric}
  ctr_1h: {kind: numeric}
  ctr_6h: {kind: numeric}
  ctr_24h: {kind: numeric}
  shown_to_user: {kind: numeric}
  clicked_by_user: {kind: numeric}
  slate_size: {kind: numeric}
  hour: {kind: time, column: impression_time}
  device_type: {kind: categorical}
  is_subscriber: {kind: categorical}
train:
  monitor: gauc
