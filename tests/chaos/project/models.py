from django.db import models

KEYS = 60


class Key(models.Model):
    """Publishers lock it, so that a key's messages have one order, whoever publishes them."""

    uses = models.IntegerField(default=0)

    def __str__(self):
        return str(self.pk)


class Entry(models.Model):
    """The ledger, written in the message's own transaction. It settles commits whose answer was lost."""

    number = models.BigIntegerField()
    destination = models.CharField(max_length=20)
    # None for a message that takes no part in ordering.
    key = models.IntegerField(null=True)

    def __str__(self):
        return str(self.number)


class Effect(models.Model):
    """What the handler wrote. Nothing is unique, so a handler that ran twice shows."""

    number = models.BigIntegerField()
    message_id = models.CharField(max_length=36)

    def __str__(self):
        return str(self.number)
