"""Measures any running server from outside: what `parley bench` and the load tests share."""
