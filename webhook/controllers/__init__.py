"""The controllers, and the manager that starts and stops them."""
