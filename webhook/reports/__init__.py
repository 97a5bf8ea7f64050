"""The results of the commands, as data. Nothing in this package prints."""
