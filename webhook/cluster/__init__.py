"""The API server client, informers and caches. No other package imports `kubernetes`."""
