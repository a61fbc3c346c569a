#!/usr/bin/env python
"""Runs the example shop. Start with: python manage.py demo"""

import os
import sys

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line

if __name__ == "__main__":
    # Not setdefault: a shell that is set up for another project must not point the demo at that one's database.
    os.environ["DJANGO_SETTINGS_MODULE"] = "example_project.settings"
    try:
        settings.INSTALLED_APPS  # noqa: B018
    except ImproperlyConfigured as error:
        sys.exit(str(error))
    execute_from_command_line(sys.argv)
