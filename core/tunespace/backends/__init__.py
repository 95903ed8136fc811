"""The back ends that come with tunespace. Each is a plugin like any other: it has an entry point, and imports only
`tunespace.api` and `tunespace.kit`.
"""
