"""What sequences have read: the pool of pages and state slots, and the `Cache` that users hold."""
