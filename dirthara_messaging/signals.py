"""Each is sent with `envelope` and `using`, after the change has been committed.

`message_retried` and `message_failed` also carry `error`. The sender is the Envelope class.
"""

from django.dispatch import Signal

message_published = Signal()
message_delivered = Signal()
message_retried = Signal()
message_failed = Signal()
