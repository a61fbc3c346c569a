"""The example shop. It reads the environment, and then the file .env beside manage.py."""

import os
import re
import secrets
from datetime import timedelta
from pathlib import Path
from typing import Any

import environ
from django.core.exceptions import ImproperlyConfigured

ROOT = Path(__file__).resolve().parent.parent
env = environ.Env()
if (ROOT / ".env").exists():
    # Windows editors begin the file with a byte order mark.
    env.read_env(ROOT / ".env", encoding="utf-8-sig")


def variable(name: str) -> str:
    value: str = env.str(name, default="")
    # django-environ keeps a trailing comment as part of the value.
    return re.split(r"\s#", value)[0].strip()


DEBUG = env.parse_value(variable("DEBUG") or "true", bool)
if not variable("SECRET_KEY"):
    # runserver passes its environment on when it reloads, so editing a file signs nobody out.
    os.environ["SECRET_KEY"] = secrets.token_urlsafe(50)
SECRET_KEY = variable("SECRET_KEY")
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]"]
ROOT_URLCONF = "example_project.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "dirthara_messaging",
    "example_project.shop",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]


def database() -> dict[str, Any]:
    if not (url := variable("DATABASE_URL")):
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": ROOT / "shop.sqlite3"}
    if url.partition("://")[0].lower() not in env.DB_SCHEMES:
        raise ImproperlyConfigured("DATABASE_URL must start with postgres://, mysql:// or sqlite://, or be unset.")
    config: dict[str, Any] = env.db_url_config(url)
    return config


def warehouse() -> dict[str, Any]:
    """BROKER_URL alone decides how the warehouse hears of orders. The shop's code is the same either way."""
    if not (url := variable("BROKER_URL")):
        return {"TRANSPORT": "log"}
    scheme, _, rest = url.partition("://")
    options = {"secret_url": f"{scheme.lower()}://{rest}"}
    name = variable("BROKER_NAME") or "shop.orders"
    if scheme.lower() in ("redis", "rediss"):
        return {"TRANSPORT": "redis", "OPTIONS": options | {"stream": name}}
    if scheme.lower() in ("amqp", "amqps"):
        return {"TRANSPORT": "rabbitmq", "OPTIONS": options | {"exchange": name, "queue": name}}
    raise ImproperlyConfigured("BROKER_URL must start with redis:// or amqp://, or be unset.")


DATABASES = {"default": database()}

# Short, so that you can watch it happen.
REMIND_AFTER = timedelta(seconds=30)

DIRTHARA_MESSAGING: dict[str, Any] = {
    "SERVICE": "shop",
    # The transport "log" is refused anywhere else.
    "ENVIRONMENT": "dev",
    "ROUTES": {
        "example_project.shop.messages.SendReceipt": "local",
        "example_project.shop.messages.RemindToPay": "local",
        "example_project.shop.messages.BookCourier": "local",
    },
    "EVENTS": {"example_project.shop.messages.OrderPlaced": {"TO": ["warehouse"], "NAME": "shop.order_placed"}},
    "DESTINATIONS": {"warehouse": warehouse()},
}
