# Avazu's click logs. `id` numbers the rows, and `hour` is YYMMDDHH.
output: runs/avazu
data:
  label: click
  ids: id
features:
  hour: {kind: time, format: "%y%m%d%H", part: hour}
  weekday: {kind: time, column: hour, format: "%y%m%d%H", part: weekday}
  weekend: {kind: time, column: hour, format: "%y%m%d%H", part: weekend}
  C1: {kind: categorical}
  banner_pos: {kind: categorical}
  site_id: {kind: categorical}
  site_domain: {kind: categorical}
  site_category: {kind: categorical}
  app_id: {kind: categorical}
  app_domain: {kind: categorical}
  app_category: {kind: categorical}
  device_id: {kind: categorical}
  device_ip: {kind: categorical}
  device_model: {kind: categorical}
  device_type: {kind: categorical}
  device_conn_type: {kind: categorical}
  C14: {kind: categorical}
  C15: {kind: categorical}
  C16: {kind: categorical}
  C17: {kind: categorical}
  C18: {kind: categorical}
  C19: {kind: categorical}
  C20: {kind: categorical}
  C21: {kind: categorical}
