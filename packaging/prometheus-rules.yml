# Alerts on the metrics of `shortwire watch`. `shortwire history` has the story behind each.
groups:
  - name: shortwire
    rules:
      - alert: ShortwireStall
        expr: increase(shortwire_incidents_total{kind="stall"}[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The server on {{ $labels.instance }}, port {{ $labels.port }}, stalled: it was {{ $labels.cause }}."

      - alert: ShortwireLoss
        expr: increase(shortwire_incidents_total{kind="loss"}[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} lost packets of port {{ $labels.port }}: {{ $labels.cause }}."

      - alert: ShortwireSlow
        expr: increase(shortwire_incidents_total{kind="slow"}[5m]) > 0
        labels:
          severity: info
        annotations:
          summary: "Port {{ $labels.port }} on {{ $labels.instance }} was much slower than usual."

      # An incident is counted once, so these two cover trouble that lasts.
      - alert: ShortwireStillStalled
        expr: sum without (cause) (rate(shortwire_stalled_seconds_total{cause=~"stopped|preempted|throttled"}[5m])) > 0.1
          or (rate(shortwire_replies_total[5m]) == 0 and sum without (cause) (rate(shortwire_stalled_seconds_total[5m])) > 0.9)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The server on {{ $labels.instance }}, port {{ $labels.port }}, keeps stalling."

      - alert: ShortwireStillDropping
        expr: sum without (reason) (rate(shortwire_drops_total[5m])) > 1 + 0.01 * rate(shortwire_requests_total[5m])
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} keeps dropping over 1% of the packets of port {{ $labels.port }}."

      - alert: ShortwireNotListening
        expr: shortwire_listening == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Nothing listens on port {{ $labels.port }} of {{ $labels.instance }}."

      - alert: ShortwireFinding
        expr: shortwire_finding{severity="critical"}
        for: 5m
        annotations:
          summary: "`shortwire doctor` finds {{ $labels.id }} on {{ $labels.instance }}."

      # A textfile stays behind when its writer has ended.
      - alert: ShortwireNotRecording
        expr: time() - shortwire_watch_updated_timestamp_seconds > 120 or shortwire_watch_storing == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "`shortwire watch` on {{ $labels.instance }} has stopped, or can't write its store."
