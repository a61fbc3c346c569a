from django.db import migrations, models

STATUSES = [("unpaid", "Unpaid"), ("paid", "Paid"), ("shipped", "Shipped"), ("refunded", "Refunded")]


class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]

    operations = [
        # The orders that exist were paid when they were placed, and wait for nothing.
        migrations.AddField("order", "status", models.CharField(choices=STATUSES, default="shipped", max_length=10)),
        migrations.AlterField("order", "status", models.CharField(choices=STATUSES, default="unpaid", max_length=10)),
        migrations.AddField("order", "reminded_at", models.DateTimeField(blank=True, null=True)),
    ]
