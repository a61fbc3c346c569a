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
    # The name of the message's class.
    kind = models.CharField(max_length=20)
    tenant = models.CharField(max_length=20, blank=True)
    replace_key = models.CharField(max_length=20, blank=True, db_index=True)

    def __str__(self):
        return str(self.number)


class Effect(models.Model):
    """Each call of a handler writes two for each message. Nothing is unique, so a handler that ran twice shows."""

    number = models.BigIntegerField()
    message_id = models.CharField(max_length=36)
    call = models.CharField(max_length=32)
    half = models.IntegerField()
    # Each way in which the handler learnt its tenant.
    tenants = models.JSONField()

    def __str__(self):
        return str(self.number)


class Compensation(models.Model):
    """Each call of on_failed writes one."""

    number = models.BigIntegerField()
    tenants = models.JSONField()

    def __str__(self):
        return str(self.number)


class Lock(models.Model):
    """To insert one is to hold it. Handlers make their errors and deadlocks with these."""

    name = models.CharField(max_length=40, primary_key=True)

    def __str__(self):
        return self.name


class Deed(models.Model):
    """What the operator or a cancel did, written in the transaction that did it. No fault can part the two."""

    kind = models.CharField(max_length=20)
    numbers = models.JSONField()

    def __str__(self):
        return self.kind
