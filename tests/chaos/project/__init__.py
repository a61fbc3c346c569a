"""A small Django project, whose handler and transports misbehave."""
