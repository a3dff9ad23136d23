groups:
  - name: sidestep
    rules:
      - alert: SidestepDown
        expr: absent(sidestep_ready == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No Sidestep replica is ready.
          description: Pods start unsteered, but those with a Sidestep scheduling gate wait. Run `sidestep doctor`.
          runbook: docs/runbook.md#sidestepdown
      - alert: SidestepNoLeader
        expr: sum(sidestep_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No Sidestep replica holds the Lease.
          description: Nothing is learned, evicted or ungated. The replicas' logs say why.
          runbook: docs/runbook.md#sidestepnoleader
      - alert: SidestepWatchStalled
        expr: sidestep_watches_stalled > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A Sidestep replica has lost sight of the cluster.
          description: "{{ $labels.instance }} cannot reopen a watch. Its /healthz names the resource."
          runbook: docs/runbook.md#sidestepwatchstalled
      - alert: SidestepWebhookFailing
        expr: sum by (webhook) (rate(sidestep_webhook_failures_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A Sidestep webhook keeps failing.
          description: "The {{ $labels.webhook }} webhook admits objects unchanged. The log has the cause."
          runbook: docs/runbook.md#sidestepwebhookfailing
      - alert: SidestepWebhookSlow
        expr: histogram_quantile(0.99, sum by (webhook, le) (rate(sidestep_webhook_duration_seconds_bucket[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A Sidestep webhook is slow.
          description: "The {{ $labels.webhook }} webhook holds up over 1% of requests for more than a second."
          runbook: docs/runbook.md#sidestepwebhookslow
      - alert: SidestepErrors
        expr: sum by (loop) (rate(sidestep_errors_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Part of Sidestep keeps failing.
          description: "The loop {{ $labels.loop }} has logged errors for half an hour."
          runbook: docs/runbook.md#sidesteperrors
      - alert: SidestepCertificateExpiring
        expr: min(sidestep_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 24 * 3600
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Sidestep's webhook certificate expires within a week.
          description: It should have been replaced by now. Once it expires, the webhooks are skipped.
          runbook: docs/runbook.md#sidestepcertificateexpiring
      - alert: SidestepPaused
        expr: max(sidestep_paused) == 1
        for: 12h
        labels: {severity: info}
        annotations:
          summary: Sidestep has been paused for 12 hours.
          description: It only observes until `sidestep resume`.
          runbook: docs/runbook.md#sidesteppaused
      - alert: SidestepNodeQuarantined
        expr: max by (node, domain, layer, reason, problem) (sidestep_quarantine_age_seconds) > 15 * 60
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.node $labels.domain }} is quarantined: {{ $labels.problem }}."
          description: >-
            The broken layer is {{ $labels.layer }} ({{ $labels.reason }}).
            Run `sidestep {{ with $labels.node }}explain node/{{ . }}{{ else }}nodes{{ end }}`.
          runbook: docs/runbook.md#sidestepnodequarantined
      - alert: SidestepNodeFailsChecks
        # It only informs, since the alert above fires for the same node.
        expr: >-
          round(sum by (check) (increase(sidestep_check_quarantine_pods_lost_total[1h])))
          and max by (check) (sidestep_check_nodes_quarantined) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: >-
            A node is quarantined because
            {{ if eq $labels.check "containers" }}containers cannot start
            {{- else if eq $labels.check "disk" }}pods cannot write to the disk
            {{- else if eq $labels.check "fork" }}pods cannot start processes
            {{- else if eq $labels.check "peer" }}pods cannot reach pods on other nodes
            {{- else if eq $labels.check "service" }}pods cannot reach Services
            {{- else if eq $labels.check "dns" }}pods cannot resolve names
            {{- else if eq $labels.check "gpu" }}the GPUs cannot compute
            {{- end }}.
          description: "Nodes that fail the check {{ $labels.check }} have cost {{ $value }} pod(s) in the last hour. `sidestep nodes` names them."
          runbook: docs/runbook.md#sidestepnodefailschecks
      - alert: SidestepCheckFailsEverywhere
        # A NetworkPolicy may be meant to keep it so. Hence it ends after an hour, and needs a quiet week to recur.
        expr: >-
          max by (check) (sidestep_check_nodes_controls_failed) > 0
          unless max by (check) (max_over_time(sidestep_check_nodes_controls_failed[7d] offset 1h)) > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: A check fails on every node that was tried, so it blames none.
          description: "The check {{ $labels.check }} fails on its controls too. The likely cause is a NetworkPolicy or an outage. Run `sidestep doctor`."
          runbook: docs/runbook.md#sidestepcheckfailseverywhere
      - alert: SidestepCheckImageNotPulled
        expr: max(sidestep_check_nodes_without_image) > 0
        # One slow pull is counted for an hour.
        for: 90m
        labels: {severity: info}
        annotations:
          summary: Nodes cannot pull the check image.
          description: "No check can run on {{ $value }} node(s). `sidestep doctor` has the kubelet's message."
          runbook: docs/runbook.md#sidestepcheckimagenotpulled
      - alert: SidestepDomainQuarantined
        expr: max(sidestep_domains_quarantined) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A whole zone or pool fails its pods.
          description: Replacing its nodes will not help. `sidestep nodes` names it and says what is wrong.
          runbook: docs/runbook.md#sidestepdomainquarantined
      - alert: SidestepQuarantineHeldBack
        expr: max by (reason) (sidestep_nodes_not_quarantined) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods fail on nodes that cannot be quarantined.
          description: "{{ $value }} node(s) are held back by {{ $labels.reason }}. `sidestep doctor` says what to do."
          runbook: docs/runbook.md#sidestepquarantineheldback
      - alert: SidestepNodeHealthNotReady
        # The alert above has the reasons that concern a node.
        expr: min(sidestep_node_health_ready) == 0 unless max(sidestep_nodes_not_quarantined) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sidestep cannot record quarantines, or cannot mark nodes.
          description: A CRD or a right is missing. `sidestep doctor` names it.
          runbook: docs/runbook.md#sidestepnodehealthnotready
      - alert: SidestepNewNodesStayTainted
        # With no replica left, only kube-state-metrics can tell.
        expr: >-
          (max(sidestep_nodes_unproven) > 0 and (max(sidestep_node_marks_forbidden) == 1 or sum(sidestep_leader) == 0))
          or (count(count by (node) (kube_node_spec_taint{key="startup-taint.cluster-autoscaler.kubernetes.io/sidestep-unproven"}))
          and absent(sidestep_ready == 1))
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: New nodes keep Sidestep's start-up taint, and take no pods.
          description: "Sidestep is down, or may not change taints, so {{ $value }} node(s) stay closed. Run `sidestep doctor`."
          runbook: docs/runbook.md#sidestepnewnodesstaytainted
      - alert: SidestepQuarantineLosingPods
        expr: sum(increase(sidestep_quarantine_pods_lost_total[5m])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Pods keep landing on quarantined nodes.
          description: They have not opted in, or the mode is Observe. Opt them in, or set `nodeHealth.taint`.
          runbook: docs/runbook.md#sidestepquarantinelosingpods
      - alert: SidestepSuspectNodes
        expr: max(sidestep_nodes_suspect) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Ready nodes fail their pods.
          description: "{{ $value }} node(s) are quarantined, or look bad where no probe can tell. `sidestep status -A` names them."
          runbook: docs/runbook.md#sidestepsuspectnodes
      - alert: SidestepEvictionBlocked
        expr: max by (reason) (sidestep_workloads_blocked{reason!~"Observe|EvictionDisabled"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Stuck pods are not being moved.
          description: "Evictions are held back by {{ $labels.reason }}. `sidestep explain` says more."
          runbook: docs/runbook.md#sidestepevictionblocked
      - alert: SidestepPolicyInvalid
        expr: max(sidestep_policies_invalid) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A SidestepPolicy has a mistake.
          description: Its last good settings apply. `sidestep doctor` names the mistake.
          runbook: docs/runbook.md#sidesteppolicyinvalid
      - alert: SidestepCapacityUnusable
        expr: >-
          sum(max by (state) (sidestep_capacity_nodes{state=~"NotReady|Suspect"}))
          / sum(max by (state) (sidestep_capacity_nodes)) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the nodes are NotReady or suspect.
          description: Their free capacity cannot be used. `sidestep capacity nodes` lists them.
          runbook: docs/runbook.md#sidestepcapacityunusable
      - alert: SidestepClaimsStuck
        expr: max by (reason) (sidestep_claim_findings{reason!="Idle"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: ResourceClaims have faults that are not being repaired.
          description: "{{ $value }} claim(s) have the finding {{ $labels.reason }}. `sidestep claims -A` says what to do."
          runbook: docs/runbook.md#sidestepclaimsstuck
      - alert: SidestepQuotaUnreserved
        expr: sum(rate(sidestep_quota_unreserved_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workloads are admitted without reserving their quota.
          description: A QuotaLedger is full or cannot be written, so two workloads may take the same room.
          runbook: docs/runbook.md#sidestepquotaunreserved
