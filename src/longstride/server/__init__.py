"""The HTTP server: routes, the key, limits and metrics. It joins the protocols to a session or replicas."""
