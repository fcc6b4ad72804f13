# Alert rules for the metrics in docs/operations.md. Name this file under `rule_files`.
groups:
  - name: ferry
    rules:
      # A miss, a lost race and the cancelled tail of a prefix are not errors.
      - alert: FerryRequestsFailing
        expr: >
          sum by (job, instance, handle, service) (rate(ferry_items_total{status!~"OK|NOT_FOUND|CONFLICT|CANCELLED"}[5m]))
          / sum by (job, instance, handle, service) (rate(ferry_items_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of {{ $labels.service }} items fail on {{ $labels.instance }}.
            Find the status in the Errors panel, and run `ferry doctor` there with the handle's URL and options.

      - alert: FerryBreakerOpen
        expr: ferry_kv_breakers_open > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot reach a KV store, so its requests to that store fail at once.
            Check the store and the network. The breaker closes by itself when the store answers.

      - alert: FerryTierFailing
        expr: >
          sum by (job, instance, handle, tier) (rate(ferry_kv_tier_items_total{tier!="store",result="error"}[5m]))
          / sum by (job, instance, handle, tier) (rate(ferry_kv_tier_items_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Tier {{ $labels.tier }} is failing on {{ $labels.instance }}, and slower stores take its load.
            Check its disk or server. Ferry's log has the error.

      - alert: FerryChunksCorrupt
        expr: sum by (job, instance, handle) (rate(ferry_items_total{service="kv",status="CORRUPT"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Chunks keep failing their checksums on {{ $labels.instance }}. Unless the machine has just lost power,
            check its disk and memory, and look for another program that writes to the store.

      - alert: FerryBacklogStuck
        expr: >
          ferry_kv_backlog_chunks > 0 unless on (job, instance, handle)
          rate(ferry_kv_tier_items_total{tier="store",operation="put",result="ok"}[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Write-behind on {{ $labels.instance }} has {{ $value }} chunks waiting and uploads none.
            Repair the last store. Unless the first tier is cache://, a restart would lose them.

      - alert: FerryWritesLost
        expr: increase(ferry_kv_backlog_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Puts that were written behind on {{ $labels.instance }} never reached the last store.
            Check that it allows writes, and the first tier's health. Unless that is cache://, flush before closing.

      - alert: FerryResourceExhausted
        expr: ferry_resource_waiters > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Work on {{ $labels.instance }} keeps queueing for {{ $labels.resource }}. Unless the store or disk is slow,
            raise the limit: max_connections, max_descriptors, memory_budget, host_copy_budget or pinned_pool.
