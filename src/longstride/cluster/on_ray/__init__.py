"""All that touches Ray. It reaches inside where Ray has no setting, so the extra pins one minor version."""
