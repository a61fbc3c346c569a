from django.db import models


class Effect(models.Model):
    """What a handler wrote. Nothing is unique, so a handler that ran twice shows."""

    number = models.IntegerField()
    parent = models.ForeignKey("self", null=True, on_delete=models.CASCADE)

    def __str__(self):
        return str(self.number)
