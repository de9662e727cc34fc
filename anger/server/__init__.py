"""The network service and its protocol adapters."""
