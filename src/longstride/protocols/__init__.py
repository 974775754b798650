"""One file per protocol. Each only translates: a body to a query, and events to a reply."""
