"""What is timed, written once for every contender that runs on Django."""

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction

from ..harness.clock import Stopwatch, seconds_each


class DjangoContender:
    is_django = True
    is_profiled = False
    # A requirement, for a peer that cannot run on the Django that we run on.
    django = None
    # SQL that counts the messages that are not acknowledged.
    unsettled_sql: str

    def set_up(self, database, apps=(), *, migrate=True, **more):
        settings.configure(
            SECRET_KEY="benchmark", USE_TZ=True, DATABASES={"default": database}, INSTALLED_APPS=list(apps), **more
        )
        django.setup()
        if migrate:
            call_command("migrate", verbosity=0)

    def publish(self, number):
        raise NotImplementedError

    def drain(self):
        """Run the contender's own worker, and return when it has acknowledged everything."""
        raise NotImplementedError

    def fill(self, numbers):
        with transaction.atomic():
            for number in numbers:
                self.publish(number)

    def publish_and_commit(self, number):
        with transaction.atomic():
            self.publish(number)

    def timed_publish(self, numbers, profile=None):
        with transaction.atomic():
            return seconds_each(self.publish, numbers, self.is_profiled and profile)

    def timed_publish_and_commit(self, numbers, profile=None):
        return seconds_each(self.publish_and_commit, numbers, self.is_profiled and profile)

    def timed_fill(self, numbers, profile=None):
        with transaction.atomic(), Stopwatch(self.is_profiled and profile) as watch:
            self.fill(numbers)
        return watch.seconds / len(numbers)

    def timed_drain(self, profile=None):
        with Stopwatch(self.is_profiled and profile) as watch:
            self.drain()
        return watch.seconds

    def unsettled(self):
        with connection.cursor() as cursor:
            cursor.execute(self.unsettled_sql)
            return cursor.fetchone()[0]
