# EB-NeRD's news impressions, a slate a row. Most of a day's articles are new, so they are ranked by
# their age and their recent views and clicks, in all slates and in similar ones.
output: runs/ebnerd
data:
  format: parquet
  # Article ids rise with time. Slates with the same newest or oldest article tend to be alike.
  sql: |
    SELECT impression_id, impression_time, user_id, device_type, is_subscriber, article,
           size(article_ids_inview) AS slate_size,
           1 / size(article_ids_inview) AS share,
           array_max(article_ids_inview) AS newest,
           array_min(article_ids_inview) AS oldest,
           ln(1 + array_max(article_ids_inview) - article) AS behind_newest,
           ln(1 + article - array_min(article_ids_inview)) AS ahead_of_oldest,
           article_id IS NULL AS on_front_page,
           article_id <=> article AS is_being_read,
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
    views_1h: {kind: count, by: article, window: 1h}
    views_24h: {kind: count, by: article, window: 24h}
    # A view's exposure is its share of the slate, which is the clicks that chance would give it.
    exposure_10m: {kind: sum, by: article, of: share, window: 10m}
    exposure_30m: {kind: sum, by: article, of: share, window: 30m}
    exposure_2h: {kind: sum, by: article, of: share, window: 2h}
    mean_share_1h: {kind: mean, by: article, of: share, window: 1h}
    clicks_3h: {kind: count, by: article, where: clicked, window: 3h}
    ctr_20m: {kind: rate, by: article, window: 20m}
    ctr_1h: {kind: rate, by: article, window: 1h}
    ctr_24h: {kind: rate, by: article, window: 24h}
    slates_with_newest: {kind: sum, by: newest, of: share, window: 24h}
    age_with_newest: {kind: age, by: [newest, article]}
    views_with_newest: {kind: count, by: [newest, article], window: 24h}
    ctr_with_newest: {kind: rate, by: [newest, article], window: 24h}
    views_with_oldest: {kind: count, by: [oldest, article], window: 24h}
    ctr_with_oldest: {kind: rate, by: [oldest, article], window: 24h}
    age_for_user: {kind: age, by: [user_id, article]}
    exposure_to_user: {kind: sum, by: [user_id, article], of: share, window: 24h}
    clicked_by_user: {kind: count, by: [user_id, article], where: clicked, window: 24h}
    taste_for_old: {kind: mean, by: user_id, of: behind_newest, where: clicked, window: 14d}
features:
  article_age: {kind: numeric}
  views_1h: {kind: numeric}
  views_24h: {kind: numeric}
  exposure_10m: {kind: numeric}
  exposure_30m: {kind: numeric}
  exposure_2h: {kind: numeric}
  mean_share_1h: {kind: numeric}
  clicks_3h: {kind: numeric}
  ctr_20m: {kind: numeric}
  ctr_1h: {kind: numeric}
  ctr_24h: {kind: numeric}
  slates_with_newest: {kind: numeric}
  age_with_newest: {kind: numeric}
  views_with_newest: {kind: numeric}
  ctr_with_newest: {kind: numeric}
  views_with_oldest: {kind: numeric}
  ctr_with_oldest: {kind: numeric}
  age_for_user: {kind: numeric}
  exposure_to_user: {kind: numeric}
  clicked_by_user: {kind: numeric}
  taste_for_old: {kind: numeric}
  slate_size: {kind: numeric}
  behind_newest: {kind: numeric}
  ahead_of_oldest: {kind: numeric}
  hour: {kind: time, column: impression_time}
  on_front_page: {kind: categorical}
  is_being_read: {kind: categorical}
  device_type: {kind: categorical}
  is_subscriber: {kind: categorical}
train:
  monitor: gauc
  ranking_loss: 1
