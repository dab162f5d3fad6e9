"""Health, metrics, the request log and OpenTelemetry spans."""
