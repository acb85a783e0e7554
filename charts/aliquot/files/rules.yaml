groups:
  - name: aliquot
    rules:
      - alert: AliquotHasNoLeader
        expr: absent(aliquot_scheduler_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of Aliquot's scheduler leads, so no GPU pod is placed. Run `aliquot doctor`.
      - alert: AliquotIsUnreachable
        expr: up{job="aliquot"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Aliquot's pod at {{ $labels.instance }} does not answer. Run `aliquot doctor`."
      - alert: AliquotCardIsUnhealthy
        expr: aliquot_card_healthy == 0 unless aliquot_card_cordoned == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.index }} of {{ $labels.node }} takes no pods. `aliquot top cards {{ $labels.node }}` says why."
      - alert: AliquotCardIsUsedOutsideKubernetes
        expr: aliquot_card_foreign_memory_bytes > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Processes that Aliquot did not place use {{ $value | humanize1024 }}B of card {{ $labels.index }} of {{ $labels.node }}."
      - alert: AliquotContainerIsOverItsShare
        expr: aliquot_container_used_memory_bytes > 1.1 * (aliquot_container_memory_limit_bytes or aliquot_container_booked_memory_bytes)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses more GPU memory than it booked, and its neighbours may run out."
      - alert: AliquotShareIsNotEnforced
        expr: aliquot_container_share_enforced == 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "Nothing holds {{ $labels.namespace }}/{{ $labels.pod }} to its share. `aliquot explain` says why."
      - alert: AliquotGpuIsIdle
        expr: aliquot_container_idle_seconds > 6 * 3600
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has held a GPU for {{ $value | humanizeDuration }} without computing."
      - alert: AliquotPodsAreWaiting
        expr: max(aliquot_scheduler_waiting_pods) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: GPU pods have been waiting for an hour. `aliquot top` names them, and `aliquot explain` says why.
