"""The `static` report: validation of static pod manifests."""
