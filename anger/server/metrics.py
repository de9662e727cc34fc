"""The service's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_LATENCY_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Metrics:
    """The metrics of one service, in a registry of their own. No label holds a client's text."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"anger_{name}", description, labels, registry=registry)

        def create_gauge(name: str, description: str) -> Gauge:
            return Gauge(f"anger_{name}", description, registry=registry)

        self.active_calls = create_gauge("active_calls", "Live calls in progress")
        self.max_calls = create_gauge("max_calls", "The limit on live calls")
        self.lag = create_gauge("lag_seconds", "Smoothed time that audio waits for a thread")
        self.calls = create_counter("calls", "Finished live calls", "protocol", "reason")
        self.refusals = create_counter("refusals", "Refused calls and uploads", "reason")
        self.audio = create_counter("audio_seconds", "Processed audio of live calls")
        self.alerts = create_counter("alerts", "Alerts")
        self.uploads = create_counter("uploads", "Scored uploads")
        self.webhook_events = create_counter("webhook_events", "Events for the webhook", "outcome")
        self.turn_latency = Histogram(
            "anger_turn_latency_seconds",
            "Time from reading the audio that completes a turn to sending the turn",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
