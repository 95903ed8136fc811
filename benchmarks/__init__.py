"""Speed, as the ratio to the fastest peer in the same run. See docs/performance.md."""
