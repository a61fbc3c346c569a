"""Settings of the suite, and of the processes that it starts. DATABASE_URL picks the database."""

import json
import os
import tempfile

import environ

SECRET_KEY = "tests"
USE_TZ = True
TIME_ZONE = "Europe/Amsterdam"
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "testserver"]
ROOT_URLCONF = "tests.urls"
STATIC_URL = "/static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "dirthara_messaging",
    "tests.testapp",
    "tests.cqrs.app",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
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


def _database(suffix):
    database = environ.Env.db_url_config(os.environ.get("DATABASE_URL") or "sqlite://")
    # A file, not memory, so that other processes can open it. The pid keeps concurrent runs apart.
    name = f"test_dirthara_{os.getpid()}{suffix}"
    sqlite = "sqlite" in database["ENGINE"]
    return database | {"TEST": {"NAME": os.path.join(tempfile.gettempdir(), name) if sqlite else name}}


DATABASES = {"default": _database(""), "other": _database("_other")}

DIRTHARA_MESSAGING = {
    "ENVIRONMENT": "test",
    "ROUTES": {
        "tests.testapp.messages.Job": "local",
        "tests.testapp.messages.Parcel": "remote",
    },
    "DESTINATIONS": {"remote": {"TRANSPORT": "tests.testapp.transports.ScriptedTransport"}},
}

# A child process gets its parent's databases and overrides here.
globals().update(json.loads(os.environ.get("TEST_SETTINGS_JSON", "{}")))
