"""The front: settings, and one module for each wire protocol. It knows neither Ray nor torch."""
