# Sends Sidestep's warnings to Slack. Copy the inner route and its receiver into your own configuration.
# For a quarantined node the message reads:
#
#   gpu-7 is quarantined: pods cannot resolve names. The broken layer is dns (DNSFails). Run `sidestep explain node/gpu-7`.
route:
  receiver: default
  routes:
    - receiver: sidestep
      matchers: ['alertname =~ "Sidestep.+"', 'severity =~ "warning|critical"']
      # One message for all the nodes that fail together.
      group_by: [alertname]
      repeat_interval: 12h
receivers:
  - name: default
  - name: sidestep
    slack_configs:
      - api_url_file: /etc/alertmanager/secrets/slack/url
        channel: "#platform"
        title: "{{ .GroupLabels.alertname }}"
        text: |-
          {{ range .Alerts.Firing }}{{ .Annotations.summary }} {{ .Annotations.description }}
          {{ end }}
