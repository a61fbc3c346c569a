from django.apps import AppConfig


class CqrsAppConfig(AppConfig):
    name = "tests.cqrs.app"
    label = "cqrsapp"
