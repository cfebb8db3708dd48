# What to do for each is in docs/operations.md.
groups:
  - name: quire
    rules:
      - alert: QuireNodeDown
        expr: up == 0 and on (job) last_over_time(quire_ready[1d])
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A node can no longer be scraped"}
      - alert: QuireRoleMissing
        expr: max by (job, role) (quire_nodes) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No node serves one of the roles"}
      - alert: QuireNotReady
        expr: quire_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A node cannot serve"}
      - alert: QuireNoLeader
        expr: quire_raft_has_leader == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A coordinator knows of no leader"}
      - alert: QuireLeasesLapse
        expr: changes(quire_lease_session[15m]) > 2
        labels: {severity: warning}
        annotations: {summary: "A node keeps losing its lease"}
      - alert: QuireBranchClosed
        expr: quire_branches{state="closed"} > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A writer cannot open a branch"}
      - alert: QuireDamagedData
        expr: >-
          quire_errors_total{sqlstate="XX001"}
          unless (quire_errors_total{sqlstate="XX001"} == quire_errors_total{sqlstate="XX001"} offset 15m)
        labels: {severity: critical}
        annotations: {summary: "A statement has met damaged data"}
      - alert: QuireServerErrors
        expr: >-
          sum by (job) (rate(quire_errors_total{sqlstate=~"40003|53...|57P03|58...|XX000"}[5m]))
          / sum by (job) (rate(quire_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the requests fail for reasons of the server's"}
      - alert: QuireSlowCommits
        expr: histogram_quantile(0.99, rate(quire_commit_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One commit in a hundred takes over a second"}
      - alert: QuireCommitQueueFull
        expr: quire_commit_queue_bytes / quire_commit_queue_limit_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A branch's queue of commits is nearly full"}
      - alert: QuireStoreFailing
        expr: >-
          sum without (operation, outcome) (rate(quire_store_calls_total{outcome="error"}[5m]))
          / sum without (operation, outcome) (rate(quire_store_calls_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Calls to the object store fail"}
      - alert: QuireAuditBacklog
        expr: quire_audit_waiting_bytes > 16 * 1024 * 1024
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The audit is not reaching the object store"}
      - alert: QuireIndexerBehind
        expr: quire_indexer_lag_commits > 100000
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The indexer has been far behind for half an hour"}
      - alert: QuireConsumerHalted
        expr: sum without (state) (quire_consumers{state=~"failing|halted"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A consumer has halted, or keeps failing"}
      - alert: QuireConsumerBehind
        expr: quire_consumer_lag_messages > 100000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A consumer has been far behind for a quarter of an hour"}
      - alert: QuireMemoryShort
        expr: quire_memory_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Work has been waiting for memory for ten minutes"}
      - alert: QuireSpillFull
        expr: quire_spill_bytes / quire_spill_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Queries have nearly used up --spill-limit"}
