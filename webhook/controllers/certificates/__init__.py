"""Issues and rotates the serving certificate, and watches the CA bundle."""
