"""A standard Flower app, monitored by flwr_nmi."""
