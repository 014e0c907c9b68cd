"""zoo within other libraries."""
