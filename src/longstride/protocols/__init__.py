"""The wire formats, without HTTP. Each only translates: a body to a query, and events to a reply."""
