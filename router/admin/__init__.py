"""The admin port: probes, metrics, `/fleet` and the status page."""
