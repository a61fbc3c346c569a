class ReadsFromReplica:
    def db_for_read(self, model, **hints):
        return "replica"


class OutboxOnOther:
    """The project's own tables are there too, since a message commits with them."""

    def db_for_write(self, model, **hints):
        return "other"
