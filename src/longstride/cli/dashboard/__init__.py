"""What `longstride top` shows: readings of a server's metrics, their history, and the screen."""
