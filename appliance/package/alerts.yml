# Prometheus alert rules for oneburst. They take the scrape job to be named `oneburst`.
groups:
  - name: oneburst
    rules:
      - alert: OneburstDown
        expr: up{job="oneburst"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The controller's agent does not answer, so pools neither grow nor shrink.
      - alert: OneburstViewStale
        expr: oneburst_view_age_seconds > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The controller has no current view of {{ $labels.view }}. Run `oneburst doctor`."
      - alert: OneburstScalingBlocked
        expr: oneburst_service_state{state=~"FAILED_.*|WARNING"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "OneFlow is in {{ $labels.state }} and takes no scale. `oneburst status` names the way out."
      - alert: OneburstBookingShort
        expr: oneburst_booked_nodes_missing > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A booking has begun and lacks {{ $value }} nodes."
      - alert: OneburstBudgetSpent
        expr: oneburst_over_budget == 1
        labels: {severity: critical}
        annotations:
          summary: The month's budget is spent, so no job starts on a VM. See `oneburst usage`.
      - alert: OneburstBudgetLow
        expr: oneburst_month_cost >= 0.8 * oneburst_monthly_budget and oneburst_over_budget == 0
        labels: {severity: warning}
        annotations:
          summary: Four fifths of the month's budget are spent. See `oneburst usage`.
      - alert: OneburstNoStandby
        expr: oneburst_standby_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The controller has no standby that could take over. `oneburst status` says why, or how far it has come.
      - alert: OneburstPoolFailing
        expr: avg_over_time(oneburst_pool_backing_off[30m]) > 0.5
        labels: {severity: warning}
        annotations:
          summary: "VMs of pool {{ $labels.pool }} keep failing. `oneburst status` says why."
      - alert: OneburstPoolUnderMin
        expr: sum without (state) (oneburst_pool_vms{state!="parked"}) < oneburst_pool_min
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has fewer VMs than its min."
      - alert: OneburstVmsUnused
        expr: oneburst_pool_vms{state="unavailable"} > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} VMs that cost money and take no jobs."
      - alert: OneburstDegraded
        expr: oneburst_healthy == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The cluster has had a problem for half an hour. Run `oneburst doctor`.
