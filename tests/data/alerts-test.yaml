# For `promtool test rules`. Every alert fires on a sick installation, and none on a healthy one.
rule_files: [../../manifests/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: healthy, with one replica restarting and one passing error
    interval: 1m
    input_series:
      - {series: 'sidestep_ready{instance="a"}', values: 1x800}
      - {series: 'sidestep_ready{instance="b"}', values: 0x800}
      - {series: 'sidestep_leader{instance="a"}', values: 1x800}
      - {series: 'sidestep_leader{instance="b"}', values: 0x800}
      - {series: sidestep_watches_stalled, values: 0x800}
      - {series: sidestep_paused, values: 1x60 0x740}
      - {series: 'sidestep_webhook_failures_total{webhook="steer"}', values: 0x5 1x795}
      - {series: 'sidestep_errors_total{loop="lease"}', values: 0x5 1x795}
      - {series: 'sidestep_webhook_duration_seconds_bucket{webhook="steer",le="0.1"}', values: 0+10x800}
      - {series: 'sidestep_webhook_duration_seconds_bucket{webhook="steer",le="+Inf"}', values: 0+10x800}
      - {series: 'sidestep_certificate_expiry_timestamp_seconds{instance="a"}', values: 9000000x800}
      - {series: 'sidestep_certificate_expiry_timestamp_seconds{instance="b"}', values: 0x800}
      - {series: sidestep_nodes_suspect, values: 0x800}
      # One node fails, costs two pods, and is repaired within ten minutes.
      - {series: 'sidestep_quarantine_age_seconds{node="a"}', values: _x5 0+60x9 stale}
      - {series: sidestep_quarantine_pods_lost_total, values: 0x5 2x795}
      - {series: sidestep_domains_quarantined, values: 0x800}
      - {series: 'sidestep_check_nodes_quarantined{check="dns"}', values: 0x5 1x3 0x790}
      - {series: 'sidestep_check_quarantine_pods_lost_total{check="dns"}', values: 0x5 2x795}
      - {series: 'sidestep_check_nodes_controls_failed{check="dns"}', values: 0x5 1x3 0x790}
      - {series: sidestep_check_nodes_without_image, values: 0x5 1x60 0x730}
      - {series: 'sidestep_nodes_not_quarantined{reason="NoControls"}', values: 0x4 1 0x795}
      - {series: sidestep_node_health_ready, values: 1x4 0 1x795}
      # Nodes keep joining, so some always have the start-up taint.
      - {series: sidestep_nodes_unproven, values: 2x800}
      - {series: sidestep_node_marks_forbidden, values: 0x800}
      - {series: 'sidestep_workloads_blocked{reason="Observe"}', values: 3x800}
      - {series: sidestep_policies_invalid, values: 0x800}
      - {series: 'sidestep_capacity_nodes{state="Usable"}', values: 5x800}
      - {series: 'sidestep_capacity_nodes{state="Cordoned"}', values: 4x800}
      - {series: 'sidestep_capacity_nodes{state="NotReady"}', values: 1x800}
      - {series: 'sidestep_claim_findings{reason="Idle"}', values: 2x800}
      - {series: sidestep_quota_unreserved_total, values: 0x5 1x795}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[13h])', eval_time: 13h, exp_samples: []}

  - name: sick
    interval: 1m
    input_series:
      - {series: sidestep_ready, values: 0x800}
      - {series: sidestep_leader, values: 0x800}
      - {series: sidestep_watches_stalled, values: 2x800}
      - {series: sidestep_paused, values: 1x800}
      - {series: 'sidestep_webhook_failures_total{webhook="steer"}', values: 0+1x800}
      - {series: 'sidestep_errors_total{loop="lease"}', values: 0+1x800}
      - {series: 'sidestep_webhook_duration_seconds_bucket{webhook="steer",le="1"}', values: 0+5x800}
      - {series: 'sidestep_webhook_duration_seconds_bucket{webhook="steer",le="2"}', values: 0+10x800}
      - {series: 'sidestep_webhook_duration_seconds_bucket{webhook="steer",le="+Inf"}', values: 0+10x800}
      - {series: sidestep_certificate_expiry_timestamp_seconds, values: 90000x800}
      - {series: sidestep_nodes_suspect, values: 1x800}
      - {series: 'sidestep_quarantine_age_seconds{node="a"}', values: 0+60x800}
      - {series: sidestep_quarantine_pods_lost_total, values: 0+1x800}
      - {series: sidestep_domains_quarantined, values: 1x800}
      - {series: 'sidestep_check_nodes_quarantined{check="dns"}', values: 1x800}
      - {series: 'sidestep_check_quarantine_pods_lost_total{check="dns"}', values: 0x800}
      - {series: 'sidestep_check_nodes_controls_failed{check="peer"}', values: 0x750 1x50}
      - {series: sidestep_check_nodes_without_image, values: 1x800}
      - {series: 'sidestep_nodes_not_quarantined{reason="CapReached"}', values: 2x800}
      - {series: sidestep_node_health_ready, values: 0x800}
      - {series: 'sidestep_workloads_blocked{reason="Other"}', values: 1x800}
      - {series: sidestep_policies_invalid, values: 1x800}
      - {series: 'sidestep_capacity_nodes{state="Usable"}', values: 7x800}
      - {series: 'sidestep_capacity_nodes{state="Suspect"}', values: 1x800}
      - {series: 'sidestep_capacity_nodes{state="NotReady"}', values: 2x800}
      - {series: 'sidestep_claim_findings{reason="StaleReservation"}', values: 1x800}
      - {series: sidestep_quota_unreserved_total, values: 0+1x800}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 13h
        exp_samples:
          - {labels: '{alertname="SidestepDown"}', value: 1}
          - {labels: '{alertname="SidestepNoLeader"}', value: 1}
          - {labels: '{alertname="SidestepWatchStalled"}', value: 1}
          - {labels: '{alertname="SidestepWebhookFailing"}', value: 1}
          - {labels: '{alertname="SidestepWebhookSlow"}', value: 1}
          - {labels: '{alertname="SidestepErrors"}', value: 1}
          - {labels: '{alertname="SidestepCertificateExpiring"}', value: 1}
          - {labels: '{alertname="SidestepPaused"}', value: 1}
          - {labels: '{alertname="SidestepNodeQuarantined"}', value: 1}
          - {labels: '{alertname="SidestepNodeFailsChecks"}', value: 1}
          - {labels: '{alertname="SidestepCheckFailsEverywhere"}', value: 1}
          - {labels: '{alertname="SidestepCheckImageNotPulled"}', value: 1}
          - {labels: '{alertname="SidestepDomainQuarantined"}', value: 1}
          - {labels: '{alertname="SidestepQuarantineHeldBack"}', value: 1}
          - {labels: '{alertname="SidestepQuarantineLosingPods"}', value: 1}
          - {labels: '{alertname="SidestepSuspectNodes"}', value: 1}
          - {labels: '{alertname="SidestepEvictionBlocked"}', value: 1}
          - {labels: '{alertname="SidestepPolicyInvalid"}', value: 1}
          - {labels: '{alertname="SidestepCapacityUnusable"}', value: 1}
          - {labels: '{alertname="SidestepClaimsStuck"}', value: 1}
          - {labels: '{alertname="SidestepQuotaUnreserved"}', value: 1}

  - name: in the middle of an upgrade, with the NodeHealth CRD missing
    interval: 1m
    input_series:
      - {series: sidestep_ready, values: 1x30}
      - {series: 'sidestep_node_health_ready{instance="a"}', values: 0x30}
      - {series: 'sidestep_node_health_ready{instance="b"}', values: 1x30}
      - {series: 'sidestep_nodes_not_quarantined{reason="CapReached"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SidestepNodeHealthNotReady"}', value: 1}

  - name: a default-deny NetworkPolicy is told of once, also across a restart and quiet hours
    interval: 1m
    input_series:
      - {series: sidestep_ready, values: 1x400}
      - {series: 'sidestep_check_nodes_controls_failed{check="dns",instance="a"}', values: 1x100 stale}
      - {series: 'sidestep_check_nodes_controls_failed{check="dns",instance="b"}', values: _x100 1x50 0x150 2x100}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SidestepCheckFailsEverywhere"}', value: 1}
      - {expr: 'max_over_time(ALERTS[330m])', eval_time: 400m, exp_samples: []}

  - name: nodes keep the start-up taint without the right, then without a leader, then without a replica
    interval: 1m
    input_series:
      - {series: sidestep_ready, values: 1x39 stale}
      - {series: sidestep_leader, values: 1x19 0x9 1x9 stale}
      - {series: sidestep_node_marks_forbidden, values: 1x9 0x29 stale}
      - {series: sidestep_nodes_unproven, values: 2x39 stale}
      - {series: 'kube_node_spec_taint{node="a",key="startup-taint.cluster-autoscaler.kubernetes.io/sidestep-unproven"}', values: 1x50}
      - {series: 'kube_node_spec_taint{node="b",key="dedicated"}', values: 1x50}
    promql_expr_test:
      - expr: &stay_tainted count by (alertname) (ALERTS{alertname="SidestepNewNodesStayTainted",alertstate="firing"})
        eval_time: 5m
        exp_samples: &fires [{labels: '{alertname="SidestepNewNodesStayTainted"}', value: 1}]
      - {expr: *stay_tainted, eval_time: 15m, exp_samples: []}
      - {expr: *stay_tainted, eval_time: 25m, exp_samples: *fires}
      - {expr: *stay_tainted, eval_time: 35m, exp_samples: []}
      - {expr: *stay_tainted, eval_time: 45m, exp_samples: *fires}

  # scripts/check_alerts.py also renders these alerts as the example's message.
  - name: one alert names each node or zone, its broken layer and the command, however many replicas report it
    interval: 1m
    input_series:
      - series: sidestep_quarantine_age_seconds{instance="a",node="gpu-7",layer="dns",reason="DNSFails",problem="pods cannot resolve names"}
        values: 0+60x20 stale
      - series: sidestep_quarantine_age_seconds{instance="b",node="gpu-7",layer="dns",reason="DNSFails",problem="pods cannot resolve names"}
        values: 0+60x20 stale
      - series: sidestep_quarantine_age_seconds{domain="zone=a",layer="network",reason="FailedCreatePodSandBox",problem="pods get no network"}
        values: 0+60x20 stale
      - series: sidestep_quarantine_age_seconds{node="just-now",layer="disk",reason="DiskFull",problem="its disk is full"}
        values: _x15 0+60x5 stale
    alert_rule_test:
      - alertname: SidestepNodeQuarantined
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: gpu-7, layer: dns, reason: DNSFails, problem: pods cannot resolve names, severity: warning}
            exp_annotations:
              summary: "gpu-7 is quarantined: pods cannot resolve names."
              description: The broken layer is dns (DNSFails). Run `sidestep explain node/gpu-7`.
              runbook: docs/runbook.md#sidestepnodequarantined
          - exp_labels: {domain: zone=a, layer: network, reason: FailedCreatePodSandBox, problem: pods get no network, severity: warning}
            exp_annotations:
              summary: "zone=a is quarantined: pods get no network."
              description: The broken layer is network (FailedCreatePodSandBox). Run `sidestep nodes`.
              runbook: docs/runbook.md#sidestepnodequarantined
      - {alertname: SidestepNodeQuarantined, eval_time: 22m, exp_alerts: []}

  - name: the alert names the layer and its cost
    interval: 1m
    input_series:
      - {series: 'sidestep_check_nodes_quarantined{check="dns"}', values: 0x70 1x20}
      - {series: 'sidestep_check_quarantine_pods_lost_total{check="dns"}', values: 0x70 4x20}
    alert_rule_test:
      - alertname: SidestepNodeFailsChecks
        eval_time: 80m
        exp_alerts:
          - exp_labels: {check: dns, severity: info}
            exp_annotations:
              summary: A node is quarantined because pods cannot resolve names.
              description: Nodes that fail the check dns have cost 4 pod(s) in the last hour. `sidestep nodes` names them.
              runbook: docs/runbook.md#sidestepnodefailschecks
